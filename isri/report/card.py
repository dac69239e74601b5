"""The model card of an exported model."""

import re
from typing import Any


def _text(value: Any) -> str:
    """Text that Markdown shows as it is."""
    return re.sub(r"([\\`*_<>\[\]|#&])", r"\\\1", str(value)).replace("\n", " ")


def model_card(export: dict[str, Any], answers: dict[str, str]) -> str:
    patch, rows = export["patch"], export["table"]
    names = {side: _text(model["name"]) for side, model in patch["models"].items()}
    table = [list(rows[0]), ["---"] * len(rows[0]), *(row.values() for row in rows)]
    effect = export["exported"]["effect"]
    lines = [
        "---",
        f"library_name: {'peft' if export['form'] == 'adapter' else 'transformers'}",
        "tags: [isri]",
        "---",
        f"# {names['finetuned']}, patched\n",
        f"Made with isri from a patch ({patch['description']}) whose donor was {names['pretrained']}. "
        "It loads without isri or the donor, and the licences of both models apply to it.\n",
        "## Measured as saved\n",
        _text(export["summary"]) + "\n",
        *(f"| {' | '.join(map(_text, row))} |" for row in table),
        "\nAll figures come from held-out data, with 95% intervals; isri-export.json holds them in full.",
    ]
    if effect:
        lines.append(f"They concern the probe {_text(effect['probe'])} alone, and say nothing of other biases.")
    if answers:
        lines.append("\n## Audit of the patch")
        lines += [f"\n**{_text(question)}** {_text(answer)}" for question, answer in answers.items()]
    return "\n".join(lines) + "\n"
