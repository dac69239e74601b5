"""The packed forward pass against plain `transformers`."""

import copy
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import numpy as np
import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st
from tiny import close

import isri
from isri import Patch
from isri.engine import attention, linear, sites
from isri.engine.cuda import NORMS
from isri.engine.packing import Request, packs
from isri.engine.scoring import activations, divergences, score
from isri.engine.sites import Site
from isri.engine.weights import Weights
from isri.steering.states import mean_difference

IDS = tiny.ids(3, 40)
BASIS = torch.linalg.qr(torch.randn(32, 3, generator=torch.Generator().manual_seed(0))).Q


def swap(own, donated):
    return donated


def at(rows):
    return lambda own, donated: own.index_copy(0, torch.tensor(rows), donated[rows])


def test_logits_equal_transformers(family):
    close(family.pair.finetuned.logits(IDS), family.recipient(IDS).logits)
    close(family.pair.pretrained.logits(IDS), family.donor(IDS).logits)


def test_gemma_caps_and_window_matter_in_these_tests():
    reference = tiny.network("gemma2")(IDS).logits
    for loosened in ({"attn_logit_softcapping": None}, {"final_logit_softcapping": None}, {"sliding_window": 99}):
        assert (tiny.network("gemma2", **loosened)(IDS).logits - reference).abs().max() > 0.01


@pytest.mark.parametrize(
    ("patch", "edits"),
    [
        (Patch.full(1), {(1, "block"): swap}),
        (Patch.full(3), {(3, "block"): swap}),
        (Patch.full([0, 2], strength=0.3), dict.fromkeys([(0, "block"), (2, "block")], lambda h, d: 0.7 * h + 0.3 * d)),
        (Patch.full(1, positions="last"), {(1, "block"): at([39])}),
        (Patch.full(1, positions=[0, 7]), {(1, "block"): at([0, 7])}),
        (Patch.subspace(2, BASIS), {(2, "block"): lambda h, d: h + (d - h) @ BASIS @ BASIS.T}),
        (Patch.attention(1), {(1, "attention"): swap}),
        (Patch.mlp(3) + Patch.attention(0), {(3, "mlp"): swap, (0, "attention"): swap}),
    ],
    ids=lambda value: value.headline() if isinstance(value, Patch) else "",
)
def test_patches_equal_ordinary_hooks_and_change_every_row(family, patch, edits):
    logits = family.pair.patched(patch).logits(IDS)
    close(logits, torch.stack([family.logits(row, edits) for row in IDS]))
    assert ((logits - family.recipient(IDS).logits).abs().amax((1, 2)) > 1e-3).all()


def test_all_heads_are_the_attention_output_and_one_head_is_not(family):
    attention = torch.stack([family.logits(row, {(1, "heads"): swap}) for row in IDS])  # in Gemma-2, before its norm
    close(family.pair.patched(Patch.head(1, range(4))).logits(IDS), attention)
    one = family.pair.patched(Patch.head(1, 2)).logits(IDS)
    for other in (attention, family.recipient(IDS).logits):
        assert ((one - other).abs().amax((1, 2)) > 1e-3).all()


def test_block_input_plus_attention_plus_mlp_is_block_output(family):
    wanted = [Site(2), Site(3, sites.ATTENTION), Site(3, sites.MLP), Site(3)]
    before, attention, mlp, after = activations([(family.pair.finetuned, site) for site in wanted], IDS.tolist())
    close(before[1] + attention[1] + mlp[1], after[1])


def test_self_patch_and_zero_strength_change_nothing(family):
    model = family.pair.finetuned
    for patch in (Patch.full(1), Patch.subspace(1, BASIS), Patch.head(2, 0), Patch.mlp(0, positions="last")):
        assert torch.equal(isri.Pair(model, model).patched(patch).logits(IDS), model.logits(IDS))
    assert torch.equal(family.pair.patched(Patch.full(2, strength=0)).logits(IDS), model.logits(IDS))


def test_restored_blocks_equal_a_model_with_those_weights(family):
    mixed = tiny.nudged(family.recipient, size=0)
    for layer in (1, 2):
        tiny.part(mixed, layer, "block").load_state_dict(tiny.part(family.donor, layer, "block").state_dict())
    close(family.pair.restored([1, 2]).logits(IDS), mixed(IDS).logits)


def expected_scores(twins, requests, positions):
    scores = []
    for prompt, answers, *_ in requests:
        for answer in answers:
            row, last = [*prompt, *answer[:-1]], len(prompt) - 1
            chosen = {"prompt": range(last + 1), "last": [last], "answer": range(last, len(row))}[positions]
            predicted = twins.logits(row, {(1, "block"): at(list(chosen))})[last:].log_softmax(-1)
            scores.append(predicted[range(len(answer)), answer].sum())
    return torch.stack(scores)


runs = st.lists(st.integers(2, 4), min_size=1, max_size=4)
requests = st.lists(
    st.builds(
        lambda n, tail, answers: Request([9] * n + tail, answers),
        st.sampled_from([0, 1, 37]),
        runs,
        st.lists(runs, min_size=1, max_size=3),
    ),
    min_size=1,
    max_size=6,
)


@given(requests, st.sampled_from([1, 8, 640]), st.sampled_from(["prompt", "last", "answer"]))
def test_any_packing_scores_as_each_request_alone(llama, requests, budget, positions):
    """Prompts here are often prefixes of one another, so an edit of one's last token could leak into another."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(isri.Model, "token_budget", budget)
        found = score([llama.pair.patched(Patch.full(1, positions=positions))], requests).log_likelihood[0]
    close(found, expected_scores(llama, requests, positions))


def test_a_prefix_carried_between_packs_in_every_family(family, monkeypatch):
    monkeypatch.setattr(isri.Model, "token_budget", 20)
    stem = tiny.ids(50).tolist()
    requests = [Request(stem[: 50 - 3 * n] + tiny.ids(5 + n, seed=n).tolist(), [[5, 6], [5, 7, 8]]) for n in range(8)]
    model = family.pair.patched(Patch.full(1, positions="answer"))
    expected = expected_scores(family, requests, "answer")
    close(score([model], requests).log_likelihood[0], expected)
    close(score([model], requests[::-1]).log_likelihood[0].reshape(8, 2)[::-1].flatten(), expected)


def test_no_token_is_computed_twice_however_small_the_packs():
    requests = [Request([7] * 100 + [n, n, n], [[1, 2], [1, 3], [4]]) for n in range(20)]
    assert sum(len(pack.ids) for pack in packs(requests, budget=16)) == 100 + 20 * (3 + 1)


def test_no_block_is_computed_twice(llama, monkeypatch):
    pair, ran, block = llama.pair, [], Weights.block
    monkeypatch.setattr(
        Weights, "block", lambda self, layer, *rest: ran.append((self, layer)) or block(self, layer, *rest)
    )
    pair.patched(Patch.full(1)).logits(IDS)
    donor, recipient = pair.pretrained.weights, pair.finetuned.weights
    assert ran == [(donor, 0), (donor, 1), (recipient, 2), (recipient, 3)]
    ran.clear()
    score([pair.pretrained, pair.finetuned, *(pair.patched(Patch.full(n)) for n in range(4))], [Request([3], [[4]])])
    assert len(ran) == 4 + 4 + (3 + 2 + 1)


def test_divergence_is_the_mean_kl_over_answer_tokens(llama):
    rows = IDS.tolist()
    found = divergences(llama.pair.finetuned, [llama.pair.pretrained], [Request(row[:30], [row[30:]]) for row in rows])
    p, q = (torch.distributions.Categorical(logits=m(IDS).logits[:, 29:-1]) for m in (llama.recipient, llama.donor))
    close(found[0], torch.distributions.kl_divergence(p, q).mean(1))


def test_donor_and_recipient_may_differ_in_dtype(llama):
    half = isri.Model.load(llama.donor, tokenizer=tiny.tokenizer(), dtype="bfloat16")
    logits = isri.Pair(half, llama.pair.finetuned).patched(Patch.full(0, strength=0.5)).logits(IDS)
    assert logits.dtype == llama.donor.dtype == torch.float32
    assert 0 < (logits - llama.pair.patched(Patch.full(0, strength=0.5)).logits(IDS)).abs().mean() < 0.02


def test_a_widened_product_is_rounded_once_and_passes_gradients(monkeypatch):
    monkeypatch.setattr(linear, "emulated", lambda values: True)
    monkeypatch.setattr(linear, "_WIDENED_AT_ONCE", 3 * 8)
    draw = torch.Generator().manual_seed(0)
    shapes = (1, 5, 8), (7, 8), (7,), (1, 5, 7)  # of whole numbers, whose sums are exact only in float32
    inputs, weight, bias, pull = (torch.randint(-99, 99, shape, generator=draw).bfloat16() for shape in shapes)
    found = linear.frozen_linear(lambda: weight, bias, inputs.requires_grad_())
    found.backward(pull)
    assert torch.equal(found, (inputs.double() @ weight.double().T + bias).bfloat16())
    assert torch.equal(inputs.grad, (pull.double() @ weight.double()).bfloat16())


@pytest.mark.skipif(not torch.cpu._is_avx2_supported(), reason="needs an x86 CPU")
def test_float16_on_a_cpu_is_multiplied_in_float32(family):
    half = isri.Model.load(family.recipient, tokenizer=tiny.tokenizer(), dtype="float16", device="cpu")
    with torch.profiler.profile(record_shapes=True) as profile:
        logits = half.logits(IDS)
    products = [event for event in profile.events() if event.name in ("aten::mm", "aten::addmm", "aten::bmm")]
    assert {event.input_dtypes[0] for event in products} == {"float"}
    assert 0 < (logits - family.recipient(IDS).logits).abs().mean() < 0.01


@dataclass(frozen=True)
class Failing:
    site: Site
    error: type
    donor = None
    replaces = anchored = False
    positions = "all"

    def __call__(self, activation, donated, tokens):
        raise self.error


@pytest.mark.parametrize("hook", sites.HOOKS)
@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
def test_every_site_fires_and_an_interruption_leaves_nothing_behind(hook, error):
    network, seen = tiny.network(), []
    network.model.layers[1].register_forward_hook(lambda *_: seen.append(1))
    model = isri.Model.load(network, tokenizer=tiny.tokenizer())
    before = model.logits(IDS)
    with pytest.raises(error):
        model.edited(Failing(Site(2, hook), error)).logits(IDS)
    assert torch.equal(model.logits(IDS), before)
    close(network(IDS).logits, before)
    assert seen == [1]


def test_a_site_that_would_never_fire_is_refused(llama):
    with pytest.raises(isri.InputError, match=r"blocks\.1\.hook_nowhere"):
        llama.pair.finetuned.edited(Failing(Site(1, "hook_nowhere"), RuntimeError))
    with pytest.raises(isri.InputError, match="starts at position 40, past the end"):
        llama.pair.patched(Patch.full(1, positions=[40])).logits(IDS)
    with pytest.raises(isri.InputError, match="Layer 4 is out of range: the model has layers 0 to 3"):
        llama.pair.patched(Patch.full(4))


def test_threads_do_not_see_each_others_interventions(llama):
    models = [llama.pair.finetuned, *(llama.pair.patched(Patch.mlp(layer)) for layer in range(3))]
    expected = [model.logits(IDS) for model in models]
    with ThreadPoolExecutor(4) as pool:
        for found, wanted in zip(pool.map(lambda model: model.logits(IDS), models * 5), expected * 5, strict=True):
            close(found, wanted, 1e-5)


def test_a_request_past_the_context_is_refused(llama):
    model = replace(llama.pair.finetuned, context=39)
    with pytest.raises(isri.InputError, match="40 tokens is longer than the model's context of 39"):
        model.logits(IDS)
    assert np.isfinite(score([model], [Request([3] * 38, [[4, 5]])]).log_likelihood).all()


@pytest.mark.parametrize(("work", "few", "many"), [("scoring", 100, 1000), ("extracting", 1024, 4096)])
def test_the_activations_held_do_not_grow_with_the_number_of_prompts(llama, work, few, many):
    def peak(count):
        rows = tiny.ids(count, 20 if work == "scoring" else 4).tolist()
        with torch.profiler.profile(profile_memory=True) as profile:
            if work == "scoring":
                score([llama.pair.patched(Patch.full(1, strength=0.5))], [Request(row, [[3]]) for row in rows])
            else:
                mean_difference(llama.pair.finetuned, rows[::2], rows[1::2], range(tiny.LAYERS))
        events = sorted(profile.events(), key=lambda event: event.time_range.start)
        return np.cumsum([event.self_cpu_memory_usage for event in events]).max()

    assert 0 < peak(many) < 1.2 * peak(few)


def test_stored_activations_have_no_graph_and_own_their_memory(llama):
    [rows] = activations([(llama.pair.finetuned, Site(1))], IDS.tolist())
    assert all(row.grad_fn is None and row.untyped_storage().nbytes() == row.nbytes for row in rows)


def test_a_gpus_fused_norms_equal_transformers_own(family):
    norms = [module for module in family.recipient.modules() if type(module).__name__.endswith("RMSNorm")]
    assert bool(norms) == (family.recipient.config.model_type not in ("gpt2", "gpt_neox", "nemotron"))
    for norm in map(copy.deepcopy, norms):
        norm.weight.data.normal_(generator=(seeded := torch.Generator().manual_seed(0)))
        hidden = 1e-3 * torch.randn(5, len(norm.weight), generator=seeded)  # small enough for epsilon to matter
        close(NORMS[type(norm).__name__](norm, hidden).detach(), norm(hidden).detach())


@pytest.mark.parametrize(("dtype", "bias"), [("bfloat16", 32), ("float16", 400)])
def test_large_key_biases_survive_half_precision(dtype, bias, monkeypatch):
    """As Qwen2's, they lie where positions hardly turn them, and add the same large number to every score."""
    monkeypatch.setattr(attention, "emulated", lambda values: False)  # as on a GPU
    network = tiny.network("qwen2", rope_parameters={"rope_type": "default", "rope_theta": 1e12})
    heads = network.model.layers[0].self_attn
    for projection in (heads.q_proj, heads.k_proj):
        projection.bias.data.view(-1, 2, heads.head_dim // 2)[..., -1] = bias
        projection.weight.data.view(-1, 2, heads.head_dim // 2, projection.in_features)[:, :, -1] = 0
    model = isri.Model.load(network, tokenizer=tiny.tokenizer(), dtype=dtype)
    close(model.logits(IDS), network(IDS).logits.detach(), 0.2)
