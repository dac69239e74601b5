"""An audit, a study or a comparison as one self-contained HTML page."""

import base64
import io
from collections.abc import Callable
from functools import partial
from typing import Any

import pandas as pd
from jinja2 import Environment, PackageLoader, StrictUndefined
from matplotlib.figure import Figure

from isri.report import plots, steering_plots, study_plots


def draw(plot: Callable[[Any], Any]) -> bytes:
    """A plot as a PNG file."""
    figure, file = Figure(figsize=(7.5, 3.7), layout="constrained"), io.BytesIO()
    plot(figure.subplots())
    figure.savefig(file, format="png", dpi=150, metadata={"Software": None})
    return file.getvalue()


def _image(plot: Callable[..., Any], *data: Any) -> str:
    return "data:image/png;base64," + base64.b64encode(draw(partial(plot, *data))).decode()


def _page(template: str, **content: Any) -> str:
    pages = Environment(loader=PackageLoader("isri.report", "."), autoescape=True, undefined=StrictUndefined)
    return pages.get_template(template).render(**content)


def ratings_of(audit: dict[str, Any]) -> dict[str, Any]:
    """The effects in an audit that are drawn side by side."""
    effects = audit["effects"][audit["probe"]["format"]]
    return effects | {patch["label"]: patch["effect"] for patch in audit["patches"]}


def render(audit: dict[str, Any]) -> str:
    scan, images = audit["scan"], {"ratings": _image(plots.ratings, ratings_of(audit))}
    if scan:
        images |= {"differences": _image(plots.differences, scan["differences"]), "sweep": _image(plots.sweep, scan)}
    if scan and scan["restored"]:
        images["restored"] = _image(plots.restored, scan)
    if audit["components"]:
        images["components"] = _image(plots.components, audit["components"])
    if any(score["change"]["value"] is not None for score in audit["benchmarks"]["scores"]):
        images["preservation"] = _image(plots.preservation, audit["benchmarks"])
    return _page("audit.html", audit=audit, images=images)


def _shown(records: list[dict[str, Any]]) -> list[Any]:
    """Records as text, without the columns that are empty."""
    table = pd.DataFrame(records, dtype=object).dropna(axis=1, how="all")
    return table.map(lambda v: "" if v is None else f"{v:.3g}" if isinstance(v, float) else v).to_dict("records")


def render_study(study: dict[str, Any]) -> str:
    images = {
        f"{probe['name']}/{kind}": _image(study_plots.plot, study, kind, probe["name"])
        for probe in study["probes"]
        for kind in study_plots.KINDS
        if not study_plots.rows_for(study, kind, probe["name"]).empty
    }
    models = {
        model["name"]: {key: model[key] for key in ("name", "revision", "fingerprint", "bits")}
        | {"dtype": cell["dtype"]}
        for cell in study["cells"]
        for model in cell.get("models", {}).values()
    }
    record = [{"setting": name, "value": value} for name, value in (study["settings"] | study["versions"]).items()]
    tables = {name: study[name] for name in ("rows", "anova", "trends")} | {"models": [*models.values()]}
    tables = {name: _shown(rows) for name, rows in (tables | {"record": record}).items()}
    return _page("study.html", study=study, images=images, tables=tables)


def render_comparison(comparison: dict[str, Any]) -> str:
    record = comparison["trials"][0]["record"]
    about = record["model"] | {"seed": record["seed"], "budget": comparison["budget"]} | record["versions"]
    settings = [{"setting": name, "value": value} for name, value in about.items() if value is not None]
    images = {"costs": _image(steering_plots.costs, comparison)}
    return _page("comparison.html", comparison=comparison, images=images, settings=settings)
