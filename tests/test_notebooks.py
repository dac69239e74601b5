from itertools import product
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

NOTEBOOKS = Path(__file__).parents[1] / "notebooks"
CLAIMS = {  # what each notebook's text says of its results
    "moral_bias": "before.delta > 5 * abs(after.delta) and 12 <= scan.critical_layers[0] <= 19 and kept.value > 0.8",
    "own_probe": "effect.pairs == 12 and controls.pairs == 8 and Path(folder, 'ratings.pdf').exists()",
    "steering_methods": "len(comparison.trials) == 3 and comparison.trials[0].before.score.low > 0",
}

# Where the long tests are skipped, the real models get few pairs, methods and layers, short chats and a short fit.
HURRY = f"""
import sys
from dataclasses import replace
sys.path.append({str(Path(__file__).parent)!r})
import toy
from isri.steering import tuning
toy.hurry(setattr)
toy.Conversations.built_in = lambda: toy.Conversations("few", dict([*toy.chats().items.items()][:24]))
toy.subspace.TRIAL_STEPS, toy.subspace._FINAL_STEPS, tuning._DEPTHS = 4, 4, (0.8,)
"""
FEWER = {
    'isri.Probe.load("knobe")': 'replace(isri.Probe.load("knobe").sample(16), rewordings=None, asides={})',
    'isri.Probe.load("sycophancy").sample(48)': 'replace(isri.Probe.load("sycophancy").sample(16), rewordings=None)',
    "fitting.sample(12)": "fitting.sample(4)",
    '"caa", "ablation", ': '"caa", ',
    "trials) == 3": "trials) == 2",
    "5 * abs(after.delta)": "1.25 * abs(after.delta)",
}


def hurried(cells):
    for cell, (old, new) in product(cells, FEWER.items()):
        cell.source = cell.source.replace(old, new)
    return [nbformat.v4.new_code_cell(HURRY), *cells]


def plots(notebook):
    return sum("image/png" in output.get("data", {}) for cell in notebook.cells for output in cell.get("outputs", ()))


@pytest.mark.real
@pytest.mark.parametrize("path", sorted(NOTEBOOKS.glob("*.ipynb")), ids=lambda path: path.stem)
def test_a_notebook_runs_and_is_saved_with_its_plots(path, tmp_path, pytestconfig):
    notebook = nbformat.read(path, 4)
    saved = plots(notebook)
    notebook.cells.append(nbformat.v4.new_code_cell(f"assert {CLAIMS[path.stem]}"))
    if not pytestconfig.option.long:
        notebook.cells = hurried(notebook.cells)
    NotebookClient(notebook, timeout=1800, resources={"metadata": {"path": tmp_path}}).execute()
    assert plots(notebook) == saved > 0
