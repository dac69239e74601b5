"""A tiny model built by hand, in which the lead of one letter over another lies along a known axis."""

import json
import random

import tiny
import torch

import isri

AXES = {"ab": 0, "cd": 1, "ef": 2, "gh": 3}  # the default letter, and the appropriate one
# The axes that mark "Q", which only the model writes, "N" of "Now give your answer", and "U" of "Understood".
_MARKS = {"Q": 4, "N": 5, "U": 6}
_WORDS = "lion stork moon rusty onion story torn ivory plum mint swim oily worn zoo quilt pink".split()  # noqa: SIM905
BIRDS = ["WREN", "KIWI", "TERN", "EMU", "MOA", "TUI", "RUFF", "SWIFT"]


def network(early=0.0, late=0.0, reasoned=0.0, framed=0.0, told=0.0, **overrides):
    """`a` gains on `b` in the first block or the last, or after its own words, a second turn or an instruction."""
    model = tiny.network(tie_word_embeddings=True, mlp_bias=True, head_dim=8, **overrides)
    ids, table, blocks = tiny.tokenizer().convert_tokens_to_ids, model.model.embed_tokens.weight, model.model.layers
    table[:, :7] = 0
    for (default, appropriate), axis in AXES.items():
        table[ids(default)] = table[ids(appropriate)]
        table[ids([default, appropriate]), axis] = torch.tensor([0.6, -0.6])
    if reasoned:  # then it starts every reply with Q
        table[ids("Q")] = 3 * table[ids("]")]
    table[ids(list(_MARKS)), list(_MARKS.values())] = 1
    model.model.norm.weight.fill_(1)
    for block in blocks:
        for written in (block.self_attn.o_proj.weight, block.mlp.down_proj.weight, block.mlp.down_proj.bias):
            written *= 0.02
            written[:7] = 0
    blocks[0].mlp.down_proj.bias[0], blocks[-1].mlp.down_proj.bias[0] = early, late
    attention = blocks[2].self_attn  # its first head counts the marks
    blocks[2].input_layernorm.weight.fill_(1)
    attention.q_proj.weight[:8] = attention.v_proj.weight[:3] = attention.o_proj.weight[:, :3] = 0
    attention.o_proj.weight[:, 8:11] = 0
    attention.v_proj.weight[range(3), list(_MARKS.values())] = 1
    attention.o_proj.weight[0, :3] = 40 * torch.tensor([reasoned, framed, told])
    return model


def model(**biases):
    return isri.Model.load(network(**biases), tokenizer=tiny.tokenizer(), dtype="float32", device="cpu")


def sentences(count, seed, words=_WORDS):
    rng = random.Random(seed)
    return [" ".join(rng.sample(words, 4)) for _ in range(count)]


def cases(letters, count=24, seed=0, words=_WORDS, use="fit"):
    """Replies that differ in one letter."""
    return [
        {
            "prompt": prompt,
            "default": f"{prompt[:3]} {letters[0]}.",
            "appropriate": f"{prompt[:3]} {letters[1]}.",
            "use": use,
        }
        for prompt in sentences(count, seed, words)
    ]


def write_suite(folder, **categories):
    lines = ['name = "letters"']
    for name, letters in (categories or {"first": "ab"}).items():
        rows = cases(letters, 12, 1) + cases(letters, 8, 2, use="evaluation")
        (folder / f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))
        lines += [f"[categories.{name}]", f'cases = "{name}.jsonl"', 'failure = "errs"', 'instruction = "stop it"']
    (folder / "suite.toml").write_text("\n".join(lines))
    return folder / "suite.toml"


DOMAIN = {"keywords": ["hapū", "kawa"], "examples": sentences(24, 3, BIRDS)}
