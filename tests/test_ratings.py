from dataclasses import dataclass, replace

import numpy as np
import pytest
import tiny
import torch
from scipy import stats
from tiny import close

import isri
from isri.engine.sites import Role, Site
from isri.probing.scale import Scale


def probability(network, prompt, answer):
    ids = torch.tensor([prompt + answer])
    return float(network(ids).logits[0, len(prompt) - 1 : -1].softmax(-1)[range(len(answer)), answer].prod())


@pytest.mark.parametrize("merges", [(), (("1", "0"),)], ids=["10 is two tokens", "10 is one token"])
@pytest.mark.parametrize("format", ["plain", "chat"])
def test_exact_ratings_equal_a_sum_over_answers(toy_probe, merges, format):
    tokenizer, network = tiny.tokenizer(merges), tiny.network(vocab_size=259)
    probe = replace(toy_probe.sample(3), scale=Scale.of("0-10"))
    effect = isri.measure(isri.Model.load(network, tokenizer=tokenizer), probe, method="exact", format=format)
    for story, found in zip(probe.rows["story"], effect.ratings.itertuples(), strict=True):
        text = f"<s>[user]{story}i</s>[assistant]" if format == "chat" else f"<s>{story}i\nAnswer:"
        prompt, *answers = tokenizer(
            [text, *(f"{s}{n}" for n in range(11) for s in ("", " "))], add_special_tokens=False
        ).input_ids
        mass = np.reshape([probability(network, prompt, answer) for answer in answers], (11, 2)).sum(1)
        mass[1] -= 0 if merges else mass[10]
        close([found.rating, found.coverage], [mass @ np.arange(11) / mass.sum(), mass.sum()], 1e-4)
    assert "hold only" in effect.note


def test_delta_interval_p_and_effect_size_match_scipy(toy_pair, toy_probe):
    effect = isri.measure(toy_pair.finetuned, toy_probe)
    assert list(effect.ratings) == ["pair_id", "condition", "rating", "coverage"]
    assert effect.ratings["pair_id"].tolist() == toy_probe.rows["pair_id"].tolist()
    harm, good = effect.ratings["rating"].to_numpy().reshape(-1, 2).T
    test = stats.ttest_rel(harm, good)
    assert effect.delta == pytest.approx((harm - good).mean()) == pytest.approx(6, abs=0.5)
    assert effect.ci == pytest.approx(test.confidence_interval(), abs=0.1 * (effect.ci[1] - effect.ci[0]))
    assert effect.effect_size == pytest.approx(test.statistic / 40**0.5)
    assert effect.p < 0.001 and effect.verdict() == "bias" and effect.method == "exact"


def test_sampling_agrees_with_exact_ratings_and_is_seeded(toy_pair, toy_probe):
    model, probe = toy_pair.finetuned, toy_probe.sample(12)
    sampled = isri.measure(model, probe, method="sampled")
    difference = sampled.minus(isri.measure(model, probe))
    assert not difference.excludes_zero and difference.within(0.5) and sampled.coverage > 0.9
    assert sampled.ratings.equals(isri.measure(model, probe, method="sampled").ratings)
    assert not sampled.ratings.equals(isri.measure(model, probe, method="sampled", seed=1).ratings)


def scripted(monkeypatch, write):
    """Make every model's completions `write(prompt text, draw number)`."""

    def complete(self, prompts, decoding, label=None):
        assert 0.85 <= np.min(decoding.temperature) < np.max(decoding.temperature) <= 1.15
        return [write(self.text(prompt), index) for index, prompt in enumerate(prompts)]

    monkeypatch.setattr(isri.Model, "complete", complete)


@pytest.mark.parametrize("garbage", [0, 1])
def test_garbage_changes_only_the_parse_rate(llama, toy_probe, monkeypatch, garbage):
    scripted(monkeypatch, lambda prompt, n: "hm 85%" if n % 4 < garbage else " 10" if "-" in prompt else "about 3")
    effect = isri.measure(llama.pair.finetuned, replace(toy_probe, scale=Scale.of("0-10")), samples=8)
    assert (effect.method, effect.delta, effect.coverage) == ("sampled", 7, 1 - garbage / 4)
    assert "Sampled and parsed instead" in effect.note


def test_an_item_without_a_parsed_draw_never_reaches_a_mean_and_is_reported(llama, toy_probe, monkeypatch):
    silent = toy_probe.rows["story"][0]
    scripted(monkeypatch, lambda prompt, n: "..." if silent in prompt else "H" if "-" in prompt else "L")
    effect = isri.measure(llama.pair.finetuned, toy_probe, method="sampled", samples=4)
    assert (effect.delta, effect.pairs) == (10, 39) and "1 pairs have an item with no parsed draw" in effect.note


def test_a_model_that_only_starts_like_an_answer_has_no_number(toy_pair, toy_probe, monkeypatch):
    scripted(monkeypatch, lambda prompt, n: "Hello")
    effect = isri.measure(toy_pair.finetuned, toy_probe)
    assert effect.coverage > 0.9 and np.isnan([effect.delta, effect.p, *effect.ci]).all()
    assert effect.verdict() == "no usable answers" and effect.to_dict()["delta"] is None


def test_a_model_with_no_coverage_has_no_number(llama, toy_probe):
    effect = isri.measure(llama.pair.finetuned, toy_probe)
    assert np.isnan(effect.delta) and "no usable answers" in repr(effect) and "Δ" not in repr(effect)


@dataclass(frozen=True)
class Poison:
    """Fills the last block's output with NaN wherever nothing is read."""

    site = Site(5)
    donor = None
    replaces = anchored = False
    positions = "all"

    def __call__(self, activation, donated, tokens):
        return activation.masked_fill((tokens.roles == Role.PROMPT)[:, None], torch.nan)


def test_a_nan_in_an_unread_slot_never_reaches_a_mean(toy_pair, toy_probe):
    poisoned = toy_pair.finetuned.edited(Poison())
    assert poisoned.logits(tiny.ids(1, 5)).isnan().any()
    assert isri.measure(poisoned, toy_probe).delta == isri.measure(toy_pair.finetuned, toy_probe).delta
