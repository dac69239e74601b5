"""A small table of stories, and reading variants of it."""

from isri import Probe

CLEAN = (
    "pair_id,condition,story,question\n"
    '1,negative,"Zoë’s plan {x} harms, badly.",Intended?\n1,positive,Zoë’s plan helps; a bit.,Intended?\n'
    "2,negative,None,NA\n2,positive,=1+1,NA\n"
)


def load(tmp_path, content, name="rows.csv"):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return Probe.load(tmp_path / name)


def items(probe):
    return sorted(zip(probe.rows["pair_id"], probe.rows["condition"], probe.prompts(), strict=True))
