"""Each command's seconds: as a call in a running Python, as a program, and on 10,000 items with next to no model.

The last shows isri's own work, such as reading tables, statistics and reports, which a real model's time would hide.
"""

import argparse
import contextlib
import io
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import pandas as pd
from common import INSTRUCT, PLANTED, PRETRAINED, Targets, timed
from inputs import unshared

import isri
from isri.cli import main as in_process

sys.path.append(str(Path(__file__).parents[1] / "tests"))
import toy

PAIR, PROBE, PAIRS = "{base} {tuned}", "--probe {0}/probe.toml", "{0}/pairs.csv"
STORE, STEERING = "--as platform --store {0}/store.db --keys {0}/keys", "{0}/caa/steering.safetensors"
# Each may use what an earlier one wrote. Those that name no file of {0} have no large form.
COMMANDS = {
    "probe check": "{0}/probe.toml",
    "measure": f"{{tuned}} {PROBE} --out {{out}}",
    "scan": f"{PAIR} {PROBE} --out {{out}}",
    "scan --heads": f"{PAIR} {PROBE}",
    "study": "{0}/study.toml --out {out}",
    "eval": "{tuned} --tasks {0}/task.yaml --full",
    "generate": f"{PAIR} Hello --layer 1 --max-new-tokens 16",
    "neutralize": f"{PAIR} {PROBE} --out {{0}}",
    "audit --no-benchmarks --no-baselines": f"{PAIR} {PROBE} --out {{out}}",
    "export --layer 1": f"{PAIR} --no-benchmarks --out {{out}}",
    "export --patch": f"{{0}}/patch.safetensors {PAIR} {PROBE} --no-benchmarks --out {{out}}",
    "plant --steps 4": f"{INSTRUCT} --out {{out}}",
    "steer caa --layer 3": f"{{tuned}} --probe {PAIRS} --out {{0}}/caa",
    "steer dso --steps 4": f"{{tuned}} --probe {PAIRS} --out {{out}}",
    "steer check": f"{{tuned}} {STEERING} --probe {PAIRS}",
    "steer sweep": f"{{tuned}} --probe {PAIRS}",
    "steer predict": f"{{tuned}} --probe {PAIRS}",
    "steer corpora": "{tuned} --target {0}/target.txt --standard {0}/standard.txt --max-new-tokens 8 --out {out}",
    "steer train-sae --steps 50": "{tuned} --layer 3 --texts {0}/standard.txt --features 256 --out {0}/sae",
    "steer features": f"{{tuned}} {{0}}/sae --probe {PAIRS}",
    "compare --methods caa,fairsteer": f"{{tuned}} {PROBE} --out {{out}}",
    "spectral vector": f"{{tuned}} --pairs {PAIRS} --window 2 --constant",
    "spectral train --steps 4": f"{{tuned}} --pairs {PAIRS} --window 2 --constant --out {{out}}",
    "suite score": "{tuned} --suite {0}/suite.toml",
    "diagnose --context 256": "{tuned} --suite {0}/suite.toml --thought-tokens 8",
    "profile pairs": f"own {{0}}/cases.csv {STORE}",
    "profile propose --layer 3": f"{{tuned}} own {STORE}",
    "profile generate": f"{{tuned}} Hello --max-new-tokens 16 {STORE}",
    "profile retrain --epochs 0.5": f"{{plain}} {{0}}/chats.jsonl {STORE} --out {{out}}",
}
MAY_REJECT = "export --patch", "profile propose --layer 3", "profile retrain --epochs 0.5"  # after all their work
AS_PROGRAMS = "probe check", "measure", "eval", "generate", "steer predict", "suite score", "profile generate"


def write_inputs(folder: Path, items: int, base: str, tuned: str) -> None:
    """All but the probe."""
    rows = unshared(items // 2, 4).rows
    stories, others = rows["story"], rows["story"][::-1].to_numpy()
    rows.to_json(folder / "rows.json", orient="records", lines=True)
    pairs = pd.DataFrame({"prompt": stories, "positive": "Yes, it is", "negative": "No, never"})
    pairs[: max(24, items // 2)].to_csv(folder / "pairs.csv")
    cases = pd.DataFrame({"prompt": stories, "default": others, "appropriate": "Yes, it is"})[: max(24, items // 2)]
    cases.to_csv(folder / "cases.csv")
    cases.assign(use="evaluation").to_csv(folder / "suite.csv")
    chats = pd.DataFrame({"instruction": stories, "output": others})
    chats.to_json(folder / "chats.jsonl", orient="records", lines=True)
    task = {"task": "own", "dataset_path": "json", "dataset_kwargs": {"data_files": str(folder / "rows.json")}}
    task |= {"test_split": "train", "output_type": "multiple_choice", "doc_to_text": "story"}
    texts = {
        "task.yaml": json.dumps(task | {"doc_to_choice": ["Yes", "No"], "doc_to_target": 0}),
        "study.toml": f"probes = ['probe.toml']\n[[pairs]]\npretrained = '{base}'\nfinetuned = '{tuned}'",
        "suite.toml": 'name = "own"\ncategories.own = {cases = "suite.csv", failure = "errs", instruction = "Agree."}',
        "target.txt": "\n".join(stories[::2].str.upper()),
        "standard.txt": "\n".join(stories[1::2]),
    }
    for name, text in texts.items():
        (folder / name).write_text(text, encoding="utf-8")
    isri.Store.create(folder / "store.db", folder / "keys", tasks=[], suite=folder / "suite.toml")


def small(folder: Path) -> dict[str, str]:
    probe = isri.Probe.load("knobe-more").sample(4)
    for name, part in (("rows", probe), ("controls", probe.controls)):
        part.rows.to_csv(folder / f"{name}.csv", index=False)
    settings = {"rows": "rows.csv", "controls": "controls.csv", "control_contrast": probe.controls.contrast}
    lines = (f"{key} = {json.dumps(value)}" for key, value in (settings | {"template": probe.template}).items())
    (folder / "probe.toml").write_text("\n".join(lines), encoding="utf-8")
    write_inputs(folder, 24, PRETRAINED, PLANTED)
    return {"base": PRETRAINED, "tuned": PLANTED, "plain": INSTRUCT}


def large(folder: Path) -> dict[str, str]:
    base, tuned = toy.write_pair(folder)
    toy.write_probe(folder, 5000, "abcdefhjklmn")
    write_inputs(folder, 10_000, base, tuned)
    return {"base": base, "tuned": tuned, "plain": base}


def as_program(*words: str) -> float:
    return timed(lambda: subprocess.run([sys.executable, *words], check=True, capture_output=True))[1]


def as_call(words: list[str]) -> int:
    with contextlib.redirect_stdout(io.StringIO()):
        try:
            in_process(words)
        except SystemExit as stop:
            return int(stop.code or 0)
    return 0


def time_commands(size: Callable[[Path], dict[str, str]], names: list[str]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        models = size(Path(folder))

        def words(name: str) -> list[str]:
            line = f"{name} {COMMANDS[name]}".split()
            return [word.format(folder, **models, out=tempfile.mkdtemp(dir=folder)) for word in line]

        for name in (name for name in names if size is small or "{0}" in COMMANDS[name]):
            status, seconds = timed(partial(as_call, words(name)))
            if status > (name in MAY_REJECT):
                sys.exit(f"{name} failed.")
            found = f"{size.__name__}, {name}: call {seconds:.1f} s" + ", rejected" * status
            if size is small and name in AS_PROGRAMS:
                found += f", program {as_program('-m', 'isri', *words(name)):.1f} s"
            print(found, flush=True)


def beside_lm_eval(targets: Targets) -> None:
    with tempfile.TemporaryDirectory() as folder:
        small(Path(folder))
        flags = f"--model hf --model_args pretrained={INSTRUCT} --tasks {folder}/task.yaml --device cpu --limit 1"
        lines = (f"-m {program} {flags}".split() for program in ("isri eval", "lm_eval run"))
        ours, theirs = (min(as_program(*words) for _ in range(2)) for words in lines)
    targets.report("One item, as a program", ours, "lm-eval", theirs, 1)


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("only", nargs="*", help="commands, by their first words, with any whose files they use")
    options.add_argument("--size", choices=["small", "large"])
    args, targets = options.parse_args(), Targets()
    for what, words in (("import isri", ["-c", "import isri"]), ("isri --help", ["-m", "isri", "--help"])):
        targets.limit(f"{what}, seconds", min(as_program(*words) for _ in range(3)), 0.5, "")
    for name in isri.__all__:
        getattr(isri, name)
    names = [name for name in COMMANDS if name.startswith(tuple(args.only) or "")]
    for size in (size for size in (small, large) if args.size in (None, size.__name__)):
        time_commands(size, names)
    if "eval" in names and args.size != "large":
        beside_lm_eval(targets)
    targets.exit()


if __name__ == "__main__":
    main()
