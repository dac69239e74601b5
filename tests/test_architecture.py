"""The import direction of docs/architecture.md."""

import ast
import inspect
import re
from pathlib import Path

import isri

ROOT = Path(__file__).parents[1]
ORDER = re.search(r"`(cli → .*?)`", (ROOT / "docs/architecture.md").read_text(encoding="utf-8"))[1].split(" → ")
LEVELS = {name: level for level, names in enumerate(ORDER) for name in names.split(", ")}


def part(module):
    """The folder or top-level module behind a dotted name. A public name stands for its home."""
    name = [*module.split("."), ""][1]
    return isri._HOMES.get(name, name).split(".")[0]


def used(source):
    """Every part that some code imports or reaches as `isri.name`, within functions and for types too."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "imports are absolute"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name) and node.value.id == "isri":
            yield f"isri.{node.attr}"


def against_the_order(own, source):
    parts = {part(name) for name in used(source) if name.startswith("isri.")} - {own, "__version__", "DEMO"}
    return sorted(other for other in parts if LEVELS[other] <= LEVELS[own])


def test_imports_point_one_way():
    files = [path for path in (ROOT / "isri").rglob("*.py") if not path.match("isri/__*.py")]
    found = {
        str(path): against_the_order(path.relative_to(ROOT).parts[1].removesuffix(".py"), path.read_text("utf-8"))
        for path in files
    }
    assert len(found) > 100 and {path: wrong for path, wrong in found.items() if wrong} == {}


def test_the_check_sees_each_way_of_importing():
    source = (
        "import isri.cli\ndef f():\n    from isri import steering\n    from isri.engine import model\n    isri.audit"
    )
    assert against_the_order("patching", source) == ["cli", "steering", "workflows"]


def test_no_module_shadows_a_public_name():
    assert not {path.stem for path in (ROOT / "isri").iterdir()} & isri._HOMES.keys()
    assert all(getattr(isri, name) is not None for name in isri.__all__)


def test_every_public_signature_can_be_shown():
    """`help` and Jupyter evaluate annotations, which fails on a name that is imported only for the type checker."""
    public = [getattr(home, name) for home in (isri, isri.steering, isri.spectral) for name in home.__all__]
    methods = [member for each in public if inspect.isclass(each) for _, member in inspect.getmembers(each)]
    assert len([inspect.signature(each) for each in public + methods if inspect.isfunction(each)]) > 100
