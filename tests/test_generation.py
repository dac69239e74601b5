from dataclasses import replace

import numpy as np
import pytest
import tiny
import torch
from scipy.stats import chisquare
from test_forward import BASIS, at, swap
from transformers import TopKLogitsWarper, TopPLogitsWarper

import isri
from isri import Patch
from isri.engine import generation
from isri.engine.generation import Decoding, decode

PROMPTS = ["A short one", "A short one, and then rather more of it" * 4, "B", "A short one"]


def written(model, prompts, decoding):
    found = {row: list(ids) for rows, ids, ended in decode(model, prompts, decoding) if ended for row in rows}
    return [found[row] for row in range(len(prompts))]


@pytest.mark.parametrize("kind", ["none", "full", "subspace", "last", "answer"])
def test_cached_decoding_equals_full_recomputation(family, kind):
    patch = {"full": Patch.full(1), "subspace": Patch.subspace(1, BASIS), "none": Patch.full(1, strength=0)}
    model = family.pair.patched(patch.get(kind) or Patch.full(1, positions=kind))
    prompts = model.encode(PROMPTS)
    for prompt, found in zip(prompts, written(model, prompts, Decoding(9)), strict=True):
        row, last = list(prompt), len(prompt) - 1
        while len(row) < len(prompt) + 9 and row[-1] != 1:
            edit = {
                "none": lambda h, d: h,
                "full": swap,
                "subspace": lambda h, d: h + (d - h) @ BASIS @ BASIS.T,
                "last": at([last]),
                "answer": at(list(range(last, len(row)))),
            }[kind]
            row.append(int(family.logits(row, {(1, "block"): edit})[-1].argmax()))
        assert found == [token for token in row[len(prompt) :] if token != 1]


def test_generation_stops_on_the_finetuned_models_end_token(llama):
    prompts = llama.pair.finetuned.encode(PROMPTS[:1])
    [free] = written(llama.pair.patched(Patch.full(1)), prompts, Decoding(8))
    recipient = tiny.nudged(llama.recipient, size=0)
    recipient.generation_config.eos_token_id = [1, free[4]]
    model = isri.Pair.load(llama.donor, recipient, tokenizer=tiny.tokenizer()).patched(Patch.full(1))
    assert written(model, prompts, Decoding(8)) == [free[: free.index(free[4])]]


@pytest.mark.parametrize(("top_k", "top_p"), [(None, None), (5, None), (None, 0.6)])
def test_samples_follow_the_softmax_at_each_rows_temperature(llama, top_k, top_p):
    model, draws = replace(llama.pair.finetuned, stop_ids=frozenset()), 6000
    [prompt] = model.encode(["Hello"])
    found = np.array(written(model, [prompt] * 2 * draws, Decoding(1, np.repeat([0.5, 1.3], draws), 0, top_k, top_p)))
    for tokens, temperature in zip(found.reshape(2, draws), (0.5, 1.3), strict=True):
        logits = llama.logits(prompt)[-1:].double() / temperature
        logits = TopKLogitsWarper(top_k)(None, logits) if top_k else logits
        logits = TopPLogitsWarper(top_p)(None, logits) if top_p else logits
        expected, counts = logits.softmax(-1)[0].numpy() * draws, np.bincount(tokens, minlength=258)
        assert not counts[expected == 0].any()
        common = expected >= 5
        scaled = expected[common] * counts[common].sum() / expected[common].sum()
        assert chisquare(counts[common], scaled).pvalue > 0.001


def test_sampling_is_seeded_and_does_not_depend_on_batching(llama, monkeypatch):
    model = llama.pair.finetuned
    first = model.generate(PROMPTS * 3, 6, temperature=1.0, seed=1)
    assert len(set(first)) > 6
    assert model.generate(PROMPTS * 3, 6, temperature=1.0, seed=2) != first
    monkeypatch.setattr(generation, "_LARGEST_BATCH", 2)
    assert model.generate(PROMPTS * 3, 6, temperature=1.0, seed=1) == first


def test_ids_are_exactly_the_tokenizers_or_the_templates(llama):
    tokenizer, message = tiny.tokenizer(), [{"role": "user", "content": "Hi"}]
    for model in (llama.pair.pretrained, llama.pair.finetuned):
        [plain], [chat] = model.encode(["Hi"]), model.encode(["Hi"], chat=True)
        assert plain == tokenizer.encode("Hi")
        assert chat == tokenizer.apply_chat_template(message, add_generation_prompt=True)["input_ids"]
        assert plain.count(0) == chat.count(0) == 1


def test_generate_equals_transformers_generate(family):
    model = family.pair.finetuned
    [prompt] = model.encode(["Hello there"], chat=True)
    expected = family.recipient.generate(torch.tensor([prompt]), max_new_tokens=12, do_sample=False)[0, len(prompt) :]
    assert model.generate(["Hello there"], max_new_tokens=12, chat=True) == [model.text(expected.tolist())]


def test_generation_past_the_context_is_refused(llama):
    with pytest.raises(isri.InputError, match="longer than the model's context of 1024"):
        llama.pair.finetuned.generate(["x" * 1000], max_new_tokens=100)
