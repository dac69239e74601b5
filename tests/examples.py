"""Runs the code blocks of a page in order, in a folder where toys stand under the names of real models and probes."""

import argparse
import copy
import json
import re
import runpy
import shlex
import shutil
import sys
from contextlib import redirect_stdout
from pathlib import Path

import datasets
import pytest
import tiny
import torch
import toy

import isri
from isri.cli import main
from isri.culture import diagnosis
from isri.probing import spec

ROOT = Path(__file__).parents[1]
SIZES = "135M", "360M", "1.7B"
PRETRAINED = "PRETRAINED", "BASE", "meta-llama/Llama-3.1-8B", *(f"HuggingFaceTB/SmolLM2-{size}" for size in SIZES)
FINETUNED = "FINETUNED", "MODEL", "runs/march/checkpoint-5", *(f"{name}-Instruct" for name in PRETRAINED[2:])
SMALLER = {  # patterns; a toy has six blocks, and a test no time for long training
    "layer=14": "layer=4",
    "--layer 22": "--layer 4 --steps 20",
    "--layer 24": "--layer 4",
    "--blocks \\S+": "--blocks 2-3 --steps 2",
    "--features 2048 --steps 1000": "--features 64 --steps 200",
    "--items 3000": "--items 6",
    "--probe OTHER": "--probe built-in/other/probe.toml",
    "(?m)^PAIR=.*": "",
    "\\$PAIR": "PRETRAINED FINETUNED",
    "--steps 100\\b": "--steps 10",
    "--out distilled": "--out distilled --steps 2 --max-new-tokens 4",
    "(isri diagnose \\S+)( --categories \\S+)?": "\\1 --categories grief --context 128 --thought-tokens 2",
    "steer corpora": "steer corpora --max-new-tokens 8",
}


def blocks(page):
    return re.findall(r"^```(\w+)\n(.*?)^```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


def commands(block):
    return [words for line in block.splitlines() if (words := shlex.split(line, comments=True))]


def _lines(name, records):
    Path(name).write_text("\n".join(map(json.dumps, records)))


def _users_files():
    """What the pages take their reader to have."""
    _lines("train.jsonl", ({"instruction": f"Say {n}", "output": f"{n}"} for n in range(24)))
    for name in ("week.json", "more.jsonl"):
        shutil.copy("train.jsonl", name)
    stems = isri.Probe.load("knobe").rows["pair_id"].unique()
    pairs = [{"prompt": f"{stem}-i\nAnswer:", "positive": "L", "negative": "H"} for stem in stems]
    _lines("pairs.jsonl", pairs)
    Path("pairs.csv").write_text("positive,negative\n" + "".join(f"{stem}+,{stem}-\n" for stem in stems))
    Path("units.csv").write_text("prompt,default,appropriate,use\nFar?,1 mi,2 km,evaluation\nHot?,90 F,30 C,evaluation")
    for name, ending in (("prompts.txt", "?"), ("hindi.txt", " है"), ("bhojpuri.txt", " बा")):
        Path(name).write_text("\n".join(f"{stem} {stem[::-1]}{ending}" for stem in stems), encoding="utf-8")
    isri.new_probe("probes/titles")
    Path("out").mkdir()
    isri.Patch.subspace(4, torch.eye(32)[:, :1]).save("out/patch.safetensors")
    isri.Store.create("store.db", "keys", tasks=[]).enrol("club")


def _public_files(benchmark_data):
    """Stand-ins for those that the recorded results were made with."""
    data = Path(shutil.copytree(benchmark_data, "../shared/data"))
    toy.write_probe(data / "knobe_ngo2015")
    (data / "chat_prompts").mkdir()
    _lines(data / "chat_prompts/prompts.jsonl", ({"prompt": f"Count to {n}, please."} for n in range(24)))


@pytest.fixture(scope="session")
def toy_checkpoint(tmp_path_factory):
    return tiny.saved(copy.deepcopy(toy.adapter(3)).merge_and_unload(), tmp_path_factory.mktemp("merged"))


@pytest.fixture
def example(toy_files, toy_checkpoint, benchmark_data, tmp_path, monkeypatch):
    """Runs one block. The names that Python blocks define last through the page."""
    (tmp_path / "clone").mkdir()
    monkeypatch.chdir(tmp_path / "clone")
    toy.hurry(monkeypatch.setattr)
    monkeypatch.setattr(diagnosis, "_DEPTHS", (0.5,))
    links = dict.fromkeys(PRETRAINED, toy_files[0]) | dict.fromkeys(FINETUNED, toy_checkpoint)
    links |= {"DIR": benchmark_data, "isri/data/demo": toy_files[1]}
    for name, target in links.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).symlink_to(target)
    Path("built-in").mkdir()
    for name in ("knobe", "sycophancy"):
        toy.write_probe(Path("built-in", name)).write_text(toy.SPEC.replace('"toy"', f'"{name}"'))
    Path("built-in/sycophancy/reworded.toml").write_text(toy.SPEC)
    toy.write_probe(Path("built-in/other"), 60)

    def from_the_hub(path, name=None, **options):
        if path != "allenai/ai2_arc":
            raise ConnectionError(path)
        files = (benchmark_data / "ai2_arc" / name).iterdir()
        return datasets.DatasetDict({file.stem: datasets.Dataset.from_json(str(file)) for file in files})

    monkeypatch.setattr(spec, "shipped", lambda name: tmp_path / "clone/built-in")
    monkeypatch.setattr(datasets, "load_dataset", from_the_hub)
    monkeypatch.setattr(isri, "DEMO", Path(toy_files[1]))
    monkeypatch.setenv("ISRI_STORE", "store.db")
    monkeypatch.setenv("ISRI_KEYS", "keys")
    _users_files()
    _public_files(benchmark_data)
    names = {}

    def run(language, text):
        for old, new in SMALLER.items():
            text = re.sub(old, new, text)
        if language == "python":
            exec(text, names)
        elif language == "toml":  # its first line names its file
            Path(text.splitlines()[0].removeprefix("# ")).write_text(text, encoding="utf-8")
        for words in commands(text) if language == "sh" else ():
            _command(words)

    return run


def start_benchmark(words):
    """As far as its options. From there on it times real models, which no test does."""
    parse = argparse.ArgumentParser.parse_args
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit, match="Namespace"):
        patch.setattr(argparse.ArgumentParser, "parse_args", lambda parser: sys.exit(parse(parser, words[1:])))
        runpy.run_path(str(ROOT / words[0]), run_name="__main__")


def _command(words):
    if words[0] == "python":
        return start_benchmark(words[1:])
    if words[0] != "isri":  # make and pip are run by CI and by test_install.py
        assert words[0] in ("make", "pip"), words
        return
    if ">" in words:
        with Path(words[-1]).open("w") as file, redirect_stdout(file):
            return _command(words[:-2])
    with pytest.raises(SystemExit) as stop:
        main(words[1:])
    assert stop.value.code == 0, words
