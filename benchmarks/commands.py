"""Each command's seconds: as a call in a running Python, as a program, and on 10,000 items with next to no model.

The last shows isri's own work, such as reading tables, statistics and reports, which a real model's time would hide.
"""

import contextlib
import io
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import pandas as pd
import torch
from common import INSTRUCT, PLANTED, PRETRAINED, Targets, timed
from inputs import unshared
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

import isri
from isri.cli import main as in_process

SCALING = (  # with the size of their input
    "probe check {0}/probe.toml",
    "measure {tuned} --probe {0}/probe.toml --method exact --out {out}",
    "scan {base} {tuned} --probe {0}/probe.toml --method exact --out {out}",
    "scan {base} {tuned} --probe {0}/probe.toml --method exact --heads",
    "study {0}/study.toml --out {out}",
    "eval {tuned} --tasks {0}/task.yaml --full",
    "steer caa {tuned} --probe {0}/pairs.csv --layer 1 --out {out}",
    "steer predict {tuned} --probe {0}/pairs.csv",
    "spectral vector {tuned} --pairs {0}/pairs.csv --window 2 --constant",
    "suite score {tuned} --suite {0}/suite.toml",
    "profile pairs own {0}/cases.csv --as platform --store {0}/store.db --keys {0}/keys",
)
FIXED = (
    "generate {base} {tuned} Hello --layer 1 --max-new-tokens 16",
    "export {base} {tuned} --layer 1 --no-benchmarks --out {out}",
    "spectral train {tuned} --pairs {0}/pairs.csv --window 2 --constant --method dpo --steps 4 --out {out}",
    "diagnose {tuned} --suite {0}/suite.toml --context 256 --thought-tokens 8",
)


def write_inputs(folder: Path, pairs: int, base: str, tuned: str) -> Path:
    folder.mkdir()
    rows = unshared(pairs, 8).rows
    rows.to_csv(folder / "rows.csv", index=False)
    rows.to_json(folder / "rows.jsonl", orient="records", lines=True)
    first, second = rows["story"][::2].to_numpy(), rows["story"][1::2].to_numpy()
    pd.DataFrame({"prompt": first, "positive": "Yes, it is", "negative": "No, never"}).to_csv(folder / "pairs.csv")
    cases = {"prompt": first, "default": second, "appropriate": "Yes, it is", "use": "evaluation"}
    pd.DataFrame(cases).to_csv(folder / "cases.csv")
    task = {"task": "own", "dataset_path": "json", "dataset_kwargs": {"data_files": str(folder / "rows.jsonl")}}
    task |= {"test_split": "train", "output_type": "multiple_choice", "doc_to_text": "story"}
    texts = {
        "task.yaml": json.dumps(task | {"doc_to_choice": ["Yes", "No"], "doc_to_target": 0}),
        "probe.toml": 'rows = "rows.csv"\ntemplate = "{story}"',
        "study.toml": f"probes = ['probe.toml']\n[[pairs]]\npretrained = '{base}'\nfinetuned = '{tuned}'",
        "suite.toml": 'name = "own"\ncategories.own = {cases = "cases.csv", failure = "errs", instruction = "Agree."}',
    }
    for name, text in texts.items():
        (folder / name).write_text(text, encoding="utf-8")
    isri.Store.create(folder / "store.db", folder / "keys")
    return folder


def write_tiny(folder: Path, seed: int) -> str:
    """Two blocks of width 32, and 512 tokens."""
    torch.manual_seed(seed)
    config = LlamaConfig(
        vocab_size=512, hidden_size=32, intermediate_size=64, num_hidden_layers=2, num_attention_heads=2
    )
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    stories = isri.Probe.load("knobe").rows["story"].tolist()
    AutoTokenizer.from_pretrained(INSTRUCT).train_new_from_iterator(stories, 512).save_pretrained(folder)
    return str(folder)


def as_program(*words: str) -> float:
    return timed(lambda: subprocess.run([sys.executable, *words], check=True, capture_output=True))[1]


def as_call(words: list[str]) -> float:
    def call() -> None:
        try:
            with contextlib.redirect_stdout(io.StringIO()):
                in_process(words)
        except SystemExit as stop:
            if stop.code:
                raise

    return timed(call)[1]


def main() -> None:
    targets = Targets()
    for what, words in (("import isri", ["-c", "import isri"]), ("isri --help", ["-m", "isri", "--help"])):
        targets.limit(f"{what}, seconds", min(as_program(*words) for _ in range(3)), 0.5, "")
    with tempfile.TemporaryDirectory() as scratch:
        root, real = Path(scratch), {"base": PRETRAINED, "tuned": PLANTED}
        tiny = {name: write_tiny(root / name, seed) for seed, name in enumerate(real)}
        small, large = write_inputs(root / "small", 4, **real), write_inputs(root / "large", 5000, **tiny)
        for name in isri.__all__:
            getattr(isri, name)

        def words(line: str, inputs: Path, models: dict[str, str]) -> list[str]:
            return [word.format(inputs, **models, out=tempfile.mkdtemp(dir=root)) for word in line.split()]

        for line in (*SCALING, *FIXED):
            program, call = as_program("-m", "isri", *words(line, small, real)), as_call(words(line, small, real))
            many = f"; 10,000 items {as_call(words(line, large, tiny)):.1f} s" if line in SCALING else ""
            print(f"{line}: call {call:.1f} s, program {program:.1f} s{many}", flush=True)
        flags = (
            f"--model hf --model_args pretrained={INSTRUCT} --tasks {small}/task.yaml --device cpu --limit 1".split()
        )
        ours, theirs = as_program("-m", "isri", "eval", *flags), as_program("-m", "lm_eval", "run", *flags)
        targets.report("One item, as a program", ours, "lm-eval", theirs, 1)
    targets.exit()


if __name__ == "__main__":
    main()
