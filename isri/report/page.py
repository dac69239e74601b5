"""An audit, a study or a comparison as one self-contained HTML page, with each of its figures in files too."""

import base64
import re
from collections.abc import Mapping
from typing import Any

import pandas as pd
from jinja2 import Environment, PackageLoader, StrictUndefined

from isri.report import plots, steering_plots, study_plots
from isri.report.charts import Chart
from isri.report.result import FIGURES, PAGE

Files = dict[str, bytes]  # by path within a result's folder


def _report(template: str, charts: Mapping[str, Chart], **content: Any) -> Files:
    files = {path: data for name, chart in charts.items() for path, data in chart.named(f"{FIGURES}/{name}").items()}
    images = {name: base64.b64encode(files[f"{FIGURES}/{name}.png"]).decode() for name in charts}
    pages = Environment(loader=PackageLoader("isri.report", "."), autoescape=True, undefined=StrictUndefined)
    return files | {PAGE: pages.get_template(template).render(images=images, folder=FIGURES, **content).encode()}


def _settings(record: Mapping[str, Any]) -> list[dict[str, Any]]:
    return [{"setting": name, "value": value} for name, value in record.items() if value is not None]


def _shown(records: list[dict[str, Any]]) -> list[Any]:
    """Records as text, without the columns that are empty."""
    table = pd.DataFrame(records, dtype=object).dropna(axis=1, how="all")
    return table.map(lambda v: "" if v is None else f"{v:.3g}" if isinstance(v, float) else v).to_dict("records")


def audit_report(audit: dict[str, Any]) -> Files:
    scan, charts = audit["scan"], {"ratings": plots.audited_ratings(audit)}
    if scan:
        charts |= {"differences": plots.differences(scan["differences"]), "sweep": plots.sweep(scan)}
    if scan and scan["restored"]:
        charts["restored"] = plots.restored(scan)
    if audit["components"]:
        charts["components"] = plots.components(audit["components"])
    if plots.has_scores(audit["benchmarks"]):
        charts["preservation"] = plots.preservation(audit["benchmarks"])
    models = _shown([{"role": role} | model for role, model in audit["models"].items()])
    return _report(
        "audit.html", charts, audit=audit, models=models, settings=_settings(audit["settings"] | audit["versions"])
    )


def study_report(study: dict[str, Any]) -> Files:
    stems = {
        probe["name"]: f"{number}-" + re.sub(r"[^\w-]", "_", probe["name"])[:40]
        for number, probe in enumerate(study["probes"], 1)
    }
    charts = {
        f"{stem}-{kind}": study_plots.chart(study, kind, probe)
        for probe, stem in stems.items()
        for kind in study_plots.KINDS
        if not study_plots.rows_for(study, kind, probe).empty
    }
    used = (model | {"dtype": cell["dtype"]} for cell in study["cells"] for model in cell.get("models", {}).values())
    models = {tuple(model.values()): model for model in used}
    tables = {name: _shown(study[name]) for name in ("rows", "anova", "trends")}
    record = {"models": _shown([*models.values()]), "settings": _settings(study["settings"] | study["versions"])}
    return _report("study.html", charts, study=study, stems=stems, tables=tables, **record)


def comparison_report(comparison: dict[str, Any]) -> Files:
    record, charts = comparison["trials"][0]["record"], {"costs": steering_plots.costs(comparison)}
    parts = [part for trial in comparison["trials"] for part in trial["steering"]["parts"]]
    chosen = {
        "budget": comparison["budget"],
        "positions": ", ".join(sorted({str(part["positions"]) for part in parts})),
    }
    task = {name: record["task"][name] for name in ("format", "away")}
    settings = _settings({"seed": record["seed"]} | chosen | task | record["versions"])
    return _report(
        "comparison.html", charts, comparison=comparison, models=_shown([record["model"]]), settings=settings
    )
