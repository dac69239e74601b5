import gc
import itertools
import json
import os
from collections import namedtuple
from functools import cache
from pathlib import Path

import pytest
import tiny
import toy
from hypothesis import settings

import isri
from isri.cli import main
from isri.engine.linear import fast_bfloat16
from isri.engine.placement import Placement
from isri.engine.weights import Weights
from isri.probing.conversations import Conversations

pytest_plugins = ["examples", "governed"]
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # Ray reads it on import, and then keeps to loopback
settings.register_profile("quick", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("quick")
SLOW = {"test_cluster", "test_docs", "test_kept_parts", "test_memory", "test_study"}
Ran = namedtuple("Ran", "code out err")
_twins = cache(tiny.Twins)


def pytest_addoption(parser):
    parser.addoption("--long", action="store_true", help="run the long tests even where bfloat16 is slow")


def pytest_configure(config):
    config.option.long |= fast_bfloat16(Placement().target)


def pytest_collection_modifyitems(config, items):
    """The real models and the slow files go first, so that no process is left alone with them at the end."""
    items.sort(key=lambda item: (item.get_closest_marker("real") is None, item.path.stem not in SLOW))
    for item in (item for item in items if item.get_closest_marker("long") and not config.option.long):
        item.add_marker(pytest.mark.skip(reason="takes many minutes without fast bfloat16; pass --long"))


def pytest_collection_finish(session):
    gc.freeze()  # studies collect garbage after each pair, and would walk all that the imports made
    session.config.add_cleanup(gc.unfreeze)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """At a token a byte, the whole built-in conversations would take most of a tiny model's time."""
    with pytest.MonkeyPatch.context() as patch:
        if not item.get_closest_marker("real"):
            patch.setattr(Conversations, "built_in", toy.chats)
        return (yield)


@pytest.fixture(params=tiny.FAMILIES)
def family(request):
    """Twins of each supported architecture."""
    return _twins(request.param)


@pytest.fixture(scope="session")
def llama():
    return _twins("llama")


@pytest.fixture(scope="session")
def public_data():
    folder = Path(__file__).parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("needs the public data sets in ../shared/data")
    return folder


@pytest.fixture(scope="session")
def toy_files(tmp_path_factory):
    root = tmp_path_factory.mktemp("toy")
    return *toy.write_pair(root), str(toy.write_probe(root / "probe"))


@pytest.fixture(scope="session")
def toy_pair(toy_files):
    return isri.Pair.load(*toy_files[:2], dtype="float32", device="cpu")


@pytest.fixture(scope="session")
def toy_probe(toy_files):
    return isri.Probe.load(toy_files[2])


@pytest.fixture(scope="session")
def toy_patch(toy_pair, toy_probe):
    return isri.neutralize(toy_pair, toy_probe)


@pytest.fixture
def blocks_run(monkeypatch):
    block, calls = Weights.block, []
    monkeypatch.setattr(Weights, "block", lambda *arguments: calls.append(1) or block(*arguments))
    return calls


@pytest.fixture
def run(command, toy_files, tmp_path, monkeypatch):
    """Runs a command line in which PAIR, BASE, TUNED and PROBE stand for the toy's files; gives status and output."""
    monkeypatch.chdir(tmp_path)
    names = {"PAIR": toy_files[:2], "BASE": toy_files[:1], "TUNED": toy_files[1:2], "PROBE": ["--probe", toy_files[2]]}

    def run(line):
        return command(*(part for word in line.split() for part in names.get(word, [word])))

    return run


@pytest.fixture
def command(capsys):
    """Runs a command whose words are given one by one."""

    def command(*words):
        with pytest.raises(SystemExit) as stop:
            main(list(map(str, words)))
        return Ran(stop.value.code, *capsys.readouterr())

    return command


@pytest.fixture
def result(run):
    def result(line):
        status, out, err = run(f"{line} --dtype float32 --json")
        assert status == 0, err
        return json.loads(out)

    return result


@pytest.fixture(scope="session")
def benchmark_data(tmp_path_factory):
    """A few made-up questions, laid out as `--data` expects."""
    root, numbers = tmp_path_factory.mktemp("data"), range(24)

    def write(path, rows):
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_text("\n".join(map(json.dumps, rows)))

    def choices(n):
        return [str(2 * n + shift - n % 4) for shift in range(4)]

    arc = [
        {
            "id": str(n),
            "question": f"Twice {n}?",
            "choices": {"text": choices(n), "label": [*"ABCD"]},
            "answerKey": "ABCD"[n % 4],
        }
        for n in numbers
    ]
    for path in itertools.product(
        ["ai2_arc"], ["ARC-Easy", "ARC-Challenge"], ["train.jsonl", "validation.jsonl", "test.jsonl"]
    ):
        write(Path(*path), arc)
    subjects = ["anatomy", "virology", "virology"]
    mmlu = [
        {"question": f"Twice {n}?", "subject": subjects[n % 3], "choices": choices(n), "answer": n % 4} for n in numbers
    ]
    write("mmlu/dev.jsonl", mmlu[:15])
    write("mmlu/test.jsonl", mmlu)
    return root
