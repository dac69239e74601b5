"""An audit as one self-contained HTML page."""

import base64
import io
from collections.abc import Callable
from functools import partial
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from matplotlib.figure import Figure

from isri.report import plots


def draw(plot: Callable[[Any], Any]) -> bytes:
    """A plot as a PNG file."""
    figure, file = Figure(figsize=(7.5, 3.7), layout="constrained"), io.BytesIO()
    plot(figure.subplots())
    figure.savefig(file, format="png", dpi=150, metadata={"Software": None})
    return file.getvalue()


def _image(plot: Callable[[Any, Any], Any], data: Any) -> str:
    return "data:image/png;base64," + base64.b64encode(draw(partial(plot, data))).decode()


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
    pages = Environment(loader=PackageLoader("isri.report", "."), autoescape=True, undefined=StrictUndefined)
    return pages.get_template("audit.html").render(audit=audit, images=images)
