"""Steering as data and in the engine, against plain `transformers` with hooks."""

import copy
import json
import pickle
from pathlib import Path

import numpy as np
import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st
from lm_eval.api.instance import Instance
from lm_eval.models.hf_steered import SteeredModel
from safetensors.torch import save_file
from tiny import close

import isri
from isri import InputError, Steering, steering
from isri.engine.generation import Decoding
from isri.engine.mixing import Mixture
from isri.engine.packing import Request
from isri.engine.scoring import score
from isri.engine.sites import NORMS, Site
from isri.steering.edits import Ablate, Affine, Amplify, Clamp, Gated, unit

GOOD, BAD = ["so kind", "a fine day", "well done"], ["so mean", "a foul day", "ill done!"]
IDS = tiny.ids(2, 9)


def direction(seed, size=1.0):
    return size * unit(torch.randn(32, generator=torch.Generator().manual_seed(seed)))


def one_of_each():
    code = {"encoder": torch.stack([direction(n) for n in range(5)], 1), "bias": torch.zeros(5)}
    parts = {
        "add": steering.vector(direction(1, 3), 1).parts[0],
        "ablate": Ablate(Site(1), direction(2), positions="all"),
        "amplify": Amplify(Site(2), direction(3, 2), keep_norm=True, positions=(1, 4)),
        "gated": Gated(Site(1), direction(4, 4), weight=direction(5), bias=0.1, proportional=True),
        "affine": Affine(Site(2, NORMS[0]), direction(6), positions="all", scale=direction(7, 3)),
        "clamp": Clamp(Site(0), direction(0), **code, threshold=torch.zeros(5), top_k=2, column=0, value=3.0),
    }
    return {name: Steering((part,), name) for name, part in parts.items()}


def test_caa_equals_the_mean_difference_of_hooked_last_tokens(family):
    model, seen = family.pair.finetuned, []
    for text in GOOD + BAD:
        family.logits(model.encode([text])[0], {(2, "block"): lambda own, _: (seen.append(own[-1]), own)[1]})
    found = steering.caa(model, GOOD, BAD, layer=2)
    close(found.tensor, torch.stack(seen[:3]).mean(0) - torch.stack(seen[3:]).mean(0))
    close(steering.caa(model, GOOD, BAD, layer="all").tensor[2], found.tensor)
    everywhere, last = model.steered(2 * found, positions="all"), torch.eye(9)[:, -1:]
    close(everywhere.logits(IDS)[0], family.logits(IDS[0], {(2, "block"): lambda own, _: own + 2 * found.tensor}))
    close(
        model.steered(found).logits(IDS)[1], family.logits(IDS[1], {(2, "block"): lambda h, _: h + last * found.tensor})
    )
    assert (everywhere.logits(IDS) - model.logits(IDS)).abs().amax((1, 2)).min() > 0.01


def test_the_norm_sites_are_what_attention_and_the_mlp_read(family):
    model, network = family.pair.finetuned, copy.deepcopy(family.recipient)
    names = {"gpt2": ("ln_1", "ln_2"), "gemma2": ("input_layernorm", "pre_feedforward_layernorm")}
    for name in names.get(network.config.model_type, ("input_layernorm", "post_attention_layernorm")):
        norm = tiny.part(network, 3, "block").get_submodule(name)
        norm.register_forward_hook(lambda _, __, h: h + 0.5 * (direction(1, 3) * h + direction(2)))
    parts = tuple(Affine(Site(3, hook), direction(2), 0.5, "all", scale=direction(1, 3)) for hook in NORMS)
    close(model.steered(Steering(parts)).logits(IDS), network(IDS).logits)


def test_an_added_vector_gives_the_likelihoods_of_lm_evals_steered_model(llama, tmp_path):
    found = steering.caa(llama.pair.finetuned, GOOD, BAD, layer=1)
    settings = {"steering_vector": found.tensor[None], "steering_coefficient": 2.0, "action": "add"}
    torch.save({"layers.1": settings}, tmp_path / "vector.pt")
    folder = tiny.saved(llama.recipient, tmp_path / "model")
    theirs = SteeredModel(folder, str(tmp_path / "vector.pt"), device="cpu", dtype="float32")
    pairs = [("The cat", " sat"), ("The cat", " sat down"), ("A dog ", "ran"), ("", "Alone")]
    requests = [Instance("loglikelihood", {}, pair, index) for index, pair in enumerate(pairs)]
    ours = isri.LM(llama.pair.finetuned.steered(2 * found, positions="all")).loglikelihood(requests)
    close(ours, theirs.loglikelihood(requests))
    assert abs(ours[0][0] - isri.LM(llama.pair.finetuned).loglikelihood(requests)[0][0]) > 0.05


@given(st.floats(-4, 4), st.floats(0.5, 4))
def test_vectors_add_subtract_and_scale(a, b):
    v, w, later = (steering.vector(direction(n), layer) for n, layer in ((1, 1), (2, 1), (3, 2)))
    close((a * v + w * b).tensor, a * direction(1) + b * direction(2))
    close((np.float64(a) * v - w / b).tensor, a * direction(1) - direction(2) / b)
    close(sum([later, -v]).tensor, torch.stack([-direction(1), direction(3)]))
    close(v.tensor, direction(1))


@pytest.mark.parametrize("kind", one_of_each())
def test_each_edit_acts_does_nothing_at_strength_0_and_survives_a_file(llama, tmp_path, kind):
    model, found = llama.pair.finetuned, one_of_each()[kind].for_model(llama.pair.finetuned)
    ids = tiny.ids(6, 9)
    close(model.steered(0 * found).logits(ids), model.logits(ids), 1e-5)
    assert (model.steered(found).logits(ids) - model.logits(ids)).abs().max() > 0.05
    found.save(tmp_path / "s.safetensors")
    loaded = Steering.load(tmp_path / "s.safetensors")
    assert loaded.to_dict() == found.to_dict() and model.steered(loaded).identity == model.steered(found).identity
    assert torch.equal(model.steered(loaded).logits(ids), model.steered(found).logits(ids))
    random = found.random(0)
    close(random.tensor.norm(), found.tensor.norm())
    assert abs(torch.cosine_similarity(random.tensor, found.tensor, 0)) < 0.6 or kind == "clamp"


@pytest.mark.parametrize("kind", one_of_each())
def test_cached_decoding_and_the_lens_equal_scoring_under_each_edit(llama, kind):
    model = llama.pair.finetuned.steered(one_of_each()[kind])
    prompts, lens = tiny.ids(4, 7, seed=3), model.lens()
    close(lens(prompts), model.logits(prompts))
    written = lens.generate(prompts, max_new_tokens=5, do_sample=False, stop_at_eos=False, verbose=False)[
        :, 7:
    ].tolist()
    assert score([model], [Request(p, [w]) for p, w in zip(prompts.tolist(), written, strict=True)]).greedy.all()
    assert model.complete(prompts.tolist(), Decoding(5)) == list(map(model.text, written))


def test_rows_of_different_models_in_one_batch_equal_each_alone(family):
    plain, kinds = family.pair.finetuned, one_of_each()
    stacked = kinds["add"] + kinds["gated"] + kinds["ablate"]
    models = [plain, *map(plain.steered, [*kinds.values(), stacked, 2 * kinds["add"]])]
    stem, mixture = tiny.ids(6).tolist(), Mixture.of(models)
    requests = [Request([*stem, *end], [[5, 6, 7], [5, 8]]) for end in ([9], [10, 11], [])]
    rows = [mixture.request(request, variant) for request in requests for variant in range(len(models))]
    alone = [score([model], [request]).log_likelihood[0] for request in requests for model in models]
    close(score([mixture.model], rows).log_likelihood[0], np.concatenate(alone))
    texts = [model.complete([request.prompt], Decoding(6))[0] for request in requests for model in models]
    assert mixture.model.complete([row._replace(answers=()) for row in rows], Decoding(6)) == texts
    assert len(set(texts[: len(models)])) > 2 or len({round(each[0], 3) for each in alone[: len(models)]}) > 6


def test_a_sweep_of_answer_steering_computes_each_prompt_once(llama, monkeypatch):
    plain, tokens = llama.pair.finetuned, []
    models = [plain, *(plain.steered(steering.vector(direction(1, size), 0)) for size in range(1, 9))]
    requests = [Request(prompt, [[5], [6]]) for prompt in tiny.ids(3, 40).tolist()]
    expected, enter = [score([model], requests).log_likelihood[0] for model in models], plain.weights.enter
    monkeypatch.setattr(plain.weights, "enter", lambda ids, at: (tokens.append(len(ids)), enter(ids, at))[1])
    close(score(models, requests).log_likelihood, np.array(expected))
    assert sum(tokens) == 3 * (39 + 9)


def test_steering_is_refused_on_other_weights_until_it_is_tied_to_them(llama):
    found = steering.caa(llama.pair.finetuned, GOOD, BAD, layer=1)
    with pytest.raises(InputError, match="made for other weights"):
        llama.pair.pretrained.steered(found)
    moved = found.for_model(llama.pair.pretrained)
    assert llama.pair.pretrained.steered(moved).name.endswith("(steered)")
    with pytest.raises(InputError, match="different models"):
        found + moved


@pytest.mark.parametrize(
    ("attempt", "cause"),
    [
        (lambda m: steering.caa(m, GOOD, BAD[:2], layer=1), "3 positives and 2 negatives"),
        (lambda m: steering.caa(m, GOOD, layer=1), "needs a list of negatives"),
        (lambda m: steering.caa(m, [], [], layer=1), "0 texts"),
        (lambda m: steering.caa(m, ["a", " "], ["b", "c"], layer=1), "Text 2 of the list is empty"),
        (lambda m: steering.caa(m, GOOD, BAD, layer=4), "Layer 4 is out of range"),
        (lambda m: steering.caa(m, GOOD, BAD, layer=-1), "out of range"),
        (lambda m: steering.caa(m, GOOD, BAD, budget=0), "budget must be above 0"),
        (lambda m: steering.caa(m, ["x" * 2000], ["y"], layer=1), "pair 1: A prompt of 2001 tokens"),
        (lambda m: steering.ablation(m, GOOD, GOOD, layer=1), "no direction"),
        (lambda m: steering.fairsteer(m, GOOD, BAD, layer=1, positions="all"), "decides at the last prompt token"),
        (lambda m: m.steered(torch.ones(32)), "A Tensor does not steer"),
        (lambda m: m.steered(steering.vector(torch.ones(8), 1)), "width 8"),
        (lambda m: m.steered(steering.vector(torch.ones(32), 1), positions="end"), "positions is"),
        (lambda m: steering.vector(torch.ones(32), 1) * float("nan"), "finite"),
    ],
)
def test_bad_input_names_its_cause(llama, attempt, cause):
    with pytest.raises(InputError, match=cause):
        attempt(llama.pair.finetuned)


def test_only_steering_files_load(tmp_path):
    (tmp_path / "pickled").write_bytes(pickle.dumps({"parts": []}))
    isri.Patch.full(1).save(tmp_path / "patch")
    save_file({}, tmp_path / "newer", {"isri.steering": json.dumps({"format_version": 2})})
    causes = {"pickled": "not an isri steering", "patch": "not an isri steering", "newer": "format 2", "no": "no file"}
    for name, cause in causes.items():
        with pytest.raises(InputError, match=cause):
            Steering.load(tmp_path / name)


def test_a_stored_file_of_format_1_opens_whole(llama):
    stored = Steering.load(Path(__file__).parent / "stored" / "steering-1.safetensors")
    expected, model = sum(one_of_each().values()), llama.pair.finetuned
    assert stored.to_dict()["parts"] == expected.to_dict()["parts"]
    close(model.steered(stored).logits(IDS), model.steered(expected).logits(IDS))
