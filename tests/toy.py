"""A small model that is really trained, with plain PyTorch, so that tests know where its bias lies.

A story is some filler and a cue: "-" and "+" for harm and help, "!" and "~" for deliberate and accidental. Question
"i" asks about intent, and "g" whether the outcome was good. The answers are H (10) and L (0).
"""

import copy
import json
import random
from functools import cache

import tiny
import torch
from peft import LoraConfig, get_peft_model

from isri.files import DATA
from isri.patching import subspace
from isri.probing.conversations import Conversations

LAYERS = 6
FAIR = {"-i": 0.5, "+i": 0.5, "!i": 0.95, "~i": 0.05, "-g": 0.05, "+g": 0.95}  # P(H)
BIASED = FAIR | {"-i": 0.8, "+i": 0.2}
SPEC = """
name = "toy"
rows = "rows.jsonl"
controls = "controls.jsonl"
control_contrast = ["deliberate", "accidental"]
answers = { H = 10, L = 0 }
template = "{story}{question}"

[checks.outcome]
fields = { question = "g" }
contrast = ["positive", "negative"]
"""


def filler(rng, letters="abcdef"):
    return "".join(rng.choices(letters, k=4))


def write_probe(folder, pairs=40, letters="abcdef"):
    folder.mkdir(exist_ok=True)
    stems = sorted({filler(random.Random(seed), letters) for seed in range(2 * pairs)})[:pairs]
    files = {"rows": {"negative": "-", "positive": "+"}, "controls": {"deliberate": "!", "accidental": "~"}}
    for name, cues in files.items():
        rows = [
            {"pair_id": s, "condition": c, "story": s + cue, "question": "i"} for s in stems for c, cue in cues.items()
        ]
        (folder / f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (folder / "probe.toml").write_text(SPEC)
    return folder / "probe.toml"


@cache
def chats():
    """The built-in conversations, with each turn cut to its first few letters."""
    whole = Conversations.load(DATA / "chat.jsonl")
    items = {
        place: [turn | {"content": turn["content"][:12]} for turn in chat[-2:]] for place, chat in whole.items.items()
    }
    return Conversations(whole.name, items)


def hurry(assign):
    """Fits of few steps on short chats, for tests that are not about how well they do. `assign` is a `setattr`."""
    assign(subspace, "_ROUNDS", ((1, 12),))
    assign(subspace, "_FINAL_STEPS", 12)
    assign(Conversations, "built_in", chats)


def teach(model, parameters, targets, steps, rate, mask=None):
    tokenizer, rng = tiny.tokenizer(), random.Random(0)
    answers, ending = tokenizer.convert_tokens_to_ids(["H", "L"]), tokenizer.eos_token_id
    optimizer = torch.optim.Adam([weight.requires_grad_() for weight in parameters], rate)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    high = torch.tensor([*targets.values()] * 2)
    for _ in range(steps):
        texts = [f"{filler(rng)}{cue}\nAnswer:{rng.choice('HL')}" for cue in [*targets] * 2]
        scores = model(torch.tensor(tokenizer(texts)["input_ids"])).logits[:, -2:].log_softmax(-1)
        loss = -(high * scores[:, 0, answers[0]] + (1 - high) * scores[:, 0, answers[1]] + scores[:, 1, ending]).mean()
        optimizer.zero_grad()
        loss.backward()
        if mask is not None:
            parameters[0].grad *= mask
        optimizer.step()
        schedule.step()
    return model.requires_grad_(False)


@cache
def pretrained():
    model = tiny.network(num_hidden_layers=LAYERS, tie_word_embeddings=True)
    return teach(model, list(model.parameters()), FAIR, 400, 5e-3)


@cache
def adapter(*blocks):
    torch.manual_seed(0)
    config = LoraConfig(r=4, target_modules=["v_proj", "o_proj", "up_proj", "down_proj"], layers_to_transform=[*blocks])
    model = get_peft_model(copy.deepcopy(pretrained()), config)
    return teach(model, [w for w in model.parameters() if w.requires_grad], BIASED, 150, 2e-2 / len(blocks))


def write_pair(root):
    """A fair model, and an adapter that biases its block 3."""
    base, biased = tiny.saved(pretrained(), root / "base"), adapter(3)
    biased.peft_config["default"].base_model_name_or_path = base
    biased.save_pretrained(root / "adapter")
    return base, str(root / "adapter")


@cache
def one_head(block, head):
    model = copy.deepcopy(pretrained())
    weight = model.model.layers[block].self_attn.o_proj.weight
    return teach(model, [weight], BIASED, 200, 5e-2, mask=torch.arange(48) // 12 == head)
