"""isri as users install it: from a wheel or from git, outside the checkout, and without its extras."""

import json
import os
import subprocess
import sys
from importlib.metadata import requires
from pathlib import Path
from types import SimpleNamespace

import pytest
from packaging.requirements import Requirement

from isri import InputError, cluster

ROOT = Path(__file__).parents[1]
EXTRAS = {"ray": "ray", "sae_lens": "sae", "trl": "dpo", "bitsandbytes": "quantize"}
WITHOUT_EXTRAS = f"""
import importlib, pkgutil, sys
sys.modules.update(dict.fromkeys({[*EXTRAS]}))
import isri, isri.errors
for module in pkgutil.walk_packages(isri.__path__, "isri."):
    if module.name != "isri.__main__":
        importlib.import_module(module.name)
for module, extra in {EXTRAS}.items():
    try:
        isri.errors.require(module, extra)
    except isri.InputError as error:
        print(error)
"""


def pip(*words):
    subprocess.run([sys.executable, "-m", "pip", "-q", *words, "--no-deps", "--no-build-isolation"], check=True)


def installed(source, folder):
    """Runs the `isri` of that install in an empty folder. Its dependencies are this environment's."""
    pip("install", "--target", folder / "site", source)
    (empty := folder / "empty").mkdir()
    place = {"cwd": empty, "env": os.environ | {"PYTHONPATH": str(folder / "site")}, "text": True}
    home = subprocess.check_output([sys.executable, "-c", "import isri; print(isri.DEMO)"], **place)
    assert Path(home.strip()).is_relative_to(folder) and (Path(home.strip()) / "adapter_model.safetensors").is_file()
    return lambda *words: json.loads(subprocess.check_output([folder / "site/bin/isri", *words, "--json"], **place))


@pytest.fixture
def from_a_wheel(tmp_path):
    pip("wheel", "--wheel-dir", tmp_path, ROOT)
    return installed(next(tmp_path.glob("isri-*.whl")), tmp_path)


@pytest.mark.real
def test_a_wheel_holds_the_demos_model_and_probe(from_a_wheel):
    assert from_a_wheel("measure", "isri.DEMO", "--pairs", "4")["delta"] > 2


@pytest.mark.real
@pytest.mark.long
def test_the_demo_of_a_wheel_finds_and_removes_the_planted_bias(from_a_wheel, tmp_path):
    found = from_a_wheel("demo")
    assert found["recommended"] == "subspace" and (tmp_path / "empty/isri-demo/report.html").is_file()
    assert found["finetuned"]["effect"]["delta"] > 3 and abs(found["patches"][0]["effect"]["delta"]) < 0.5
    assert 12 <= found["scan"]["critical_layers"][0] <= 19
    assert len(found["models"]["pretrained"]["revision"]) == len(found["models"]["finetuned"]["base_revision"]) == 40


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs a git checkout")
def test_an_install_from_git_has_its_data(tmp_path):
    assert installed(f"git+{ROOT.as_uri()}", tmp_path)("probe", "check", "sycophancy")["pairs"] == 128


@pytest.mark.parametrize(("python", "wanted"), [("3.14", True), ("3.15", False)])
def test_the_development_install_asks_for_ray_only_where_it_has_a_build(python, wanted):
    markers = [need.marker for need in map(Requirement, requires("isri")) if need.name == "ray"]
    assert any(marker.evaluate({"extra": "dev", "python_version": python}) for marker in markers) == wanted


@pytest.mark.parametrize(("python", "advice"), [((3, 14), "pip install"), ((3, 15), "Use Python 3.14")])
def test_without_ray_the_advice_is_one_that_can_work(python, advice, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    monkeypatch.setattr(cluster, "sys", SimpleNamespace(version_info=python))
    with pytest.raises(InputError, match=advice), cluster.connected("127.0.0.1:1", []):
        pass


def test_the_core_needs_no_extra_and_names_the_command_for_each():
    messages = subprocess.check_output([sys.executable, "-c", WITHOUT_EXTRAS], text=True).splitlines()
    for (module, extra), message in zip(EXTRAS.items(), messages, strict=True):
        assert f'pip install "{module.replace("_", "-")}' in message and f"'.[{extra}]'" in message
