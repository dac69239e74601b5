"""Find a bias that finetuning put into a language model, patch it out, and measure the cost."""

from importlib import import_module
from pathlib import Path
from typing import Any

__version__ = "0.6.3"
DEMO = Path(__file__).parent / "data" / "demo"  # an adapter that plants a Knobe effect in SmolLM2-135M-Instruct

# Names resolve on first use, because importing torch and transformers takes seconds.
_HOMES = {
    "InputError": "errors",
    "Model": "engine.model",
    "Pair": "engine.pair",
    "Probe": "probing.probe",
    "new_probe": "probing.authoring",
    "check_probe": "probing.authoring",
    "Effect": "probing.effect",
    "measure": "probing.ratings",
    "Patch": "patching.patch",
    "Scan": "patching.sweep",
    "scan": "patching.sweep",
    "scan_in_turn": "patching.in_turn",
    "LM": "evaluation.adapter",
    "evaluate": "evaluation.preservation",
    "Audit": "workflows.findings",
    "audit": "workflows.auditing",
    "export": "workflows.exporting",
    "ExportError": "errors",
    "neutralize": "patching.neutralizing",
    "components": "patching.attribution",
    "plant": "training.planting",
    "study": "workflows.studies.running",
    "Study": "workflows.studies.findings",
    "Steering": "steering.interventions",
    "steer": "workflows.comparing",
    "compare": "workflows.comparing",
    "judge": "workflows.trials",
    "Suite": "culture.suite",
    "score_suite": "culture.scores",
    "write_sheet": "culture.sheets",
    "read_sheets": "culture.sheets",
    "diagnose": "culture.diagnosis",
    "Refused": "errors",
    "Keys": "governance.keys",
    "Store": "governance.store",
    "Profiles": "governance.serving",
    "propose": "governance.corrections",
    "run_gate": "governance.corrections",
    "refresh": "governance.corrections",
    "retrain": "workflows.retraining",
    "export_profile": "workflows.profile_export",
}
_PACKAGES = ["steering", "spectral"]
__all__ = ["DEMO", *_HOMES, *_PACKAGES]


def __getattr__(name: str) -> Any:
    if name in _PACKAGES:
        return import_module(f"isri.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'isri' has no attribute {name!r}")
    return getattr(import_module(f"isri.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
