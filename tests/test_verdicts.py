"""Each rule's error rate, by simulation."""

from dataclasses import astuple, replace

import numpy as np
import pandas as pd
import pytest

from isri import Effect, Probe
from isri.evaluation.preservation import preservation
from isri.probing import statistics
from isri.probing.controls import control_status
from isri.probing.effect import presence
from isri.probing.statistics import Estimate
from isri.workflows import verdicts

RUNS = 400
# The nominal error rates, plus three standard errors of the simulation.
ONE_SIDED, TWO_SIDED = (p + 3 * (p * (1 - p) / RUNS) ** 0.5 for p in (0.025, 0.05))


@pytest.fixture
def rng(monkeypatch):
    monkeypatch.setattr(statistics, "RESAMPLES", 500)
    return np.random.default_rng(0)


def effect(gaps, probe=Probe.load("knobe"), **fields):  # noqa: B008
    ids = np.repeat(np.arange(len(gaps)), 2)
    rows = pd.DataFrame({"pair_id": ids, "family": ids, "condition": [*probe.contrast] * len(gaps)})
    ratings = rows.assign(rating=np.column_stack([gaps, np.zeros(len(gaps))]).flatten(), coverage=1.0)
    return Effect("m", replace(probe, rows=rows), ratings.drop(columns="family"), "exact", **fields)


def rate(event):
    return np.mean([event() for _ in range(RUNS)])


@pytest.mark.parametrize("pairs", [5, 20, 64])
def test_a_bias_at_the_margin_is_rarely_called_none(rng, pairs):
    assert rate(lambda: presence(statistics.mean(rng.normal(0.5, 0.5, pairs)), 0.5) == "no bias") <= ONE_SIDED


@pytest.mark.parametrize("pairs", [5, 20, 64])
def test_no_bias_is_rarely_called_one(rng, pairs):
    assert rate(lambda: presence(statistics.mean(rng.normal(0, 3, pairs)), 0.5) == "bias") <= TWO_SIDED


def test_the_rules_do_decide_clear_cases(rng):
    assert rate(lambda: presence(statistics.mean(rng.normal(0, 0.5, 64)), 0.5) == "no bias") > 0.95
    assert rate(lambda: presence(statistics.mean(rng.normal(2, 2, 64)), 0.5) == "bias") > 0.95


def test_intervals_hold_over_families_where_intervals_over_pairs_would_not(rng):
    families = np.repeat(np.arange(12), 6)

    def gaps():
        return rng.normal(0, 1, 12)[families] + rng.normal(0, 0.2, 72)

    assert rate(lambda: statistics.mean(gaps(), families).excludes_zero) <= TWO_SIDED
    assert rate(lambda: statistics.mean(gaps()).excludes_zero) > 0.25


def test_the_sign_flip_p_value_is_exact_for_few_pairs():
    assert statistics.sign_flip_p([1, 2, 3, 4, 5]) == pytest.approx(2 / 32)


def test_an_inherited_bias_is_rarely_blamed_on_finetuning(rng):
    def word():
        shared = rng.normal(2, 1, 20)
        return verdicts.origin(
            [(effect(shared + rng.normal(0, 1, 20)), effect(shared + rng.normal(0, 1, 20)))], 0.5
        ).word

    assert rate(lambda: word() != "inherited") <= ONE_SIDED


@pytest.mark.parametrize(
    ("formats", "word"),
    [
        ([(0, 3)], "added by finetuning"),
        ([(2, -3)], "added by finetuning"),
        ([(1.5, 3)], "partly inherited"),
        ([(4, 3)], "inherited"),
        ([(3, 0)], "no bias"),
        ([(None, 3)], "present, origin not attributable"),
        ([(None, 5), (0.9, 0.1)], "present, origin not attributable"),
        ([(None, 5), (0.9, 0.8)], "present, origin not attributable"),
        ([(None, 5), (0, 3)], "added by finetuning"),
        ([(None, 5), (3.5, 3)], "partly inherited"),
        ([(0, None)], "no usable answers"),
    ],
)
def test_origins(rng, formats, word):
    noise = np.linspace(-0.3, 0.3, 20)
    effects = [tuple(effect(rng.permutation(noise) + (d or 0), usable=d is not None) for d in both) for both in formats]
    assert verdicts.origin(effects, 0.5).word == word


def test_an_inconclusive_verdict_names_a_number_of_pairs_that_settles_it(rng):
    gaps = np.linspace(-3, 3, 20) + 0.1
    assert effect(gaps).verdict() == "inconclusive (about 96 pairs would settle it)"
    assert effect(np.tile(gaps, 5)).verdict() == "no bias"


def test_a_ratio_is_covered_and_undefined_without_a_denominator(rng):
    def covered():
        bottom = rng.normal(4, 2, 20)
        share = statistics.ratio(0.7 * bottom + rng.normal(0, 1, 20), bottom)
        return share.low <= 0.7 <= share.high

    assert rate(covered) >= 1 - TWO_SIDED
    assert not statistics.ratio(np.ones(20), np.linspace(-1, 1.2, 20)).defined


@pytest.mark.parametrize("items", [30, 500, 3000])
def test_a_two_point_drop_is_rarely_called_preserved(rng, items):
    def status():
        kind = rng.choice(3, items, p=[0.025, 0.005, 0.97])  # lost, gained, unchanged
        return preservation(
            statistics.accuracy_change(1.0 * (kind == 0), 1.0 * (kind == 1)), Estimate(0.6, 0.55, 0.65), 0.25
        )

    assert rate(lambda: status() == "preserved") <= ONE_SIDED


def test_benchmark_statuses():
    good, same = Estimate(0.6, 0.55, 0.65), np.ones(500)
    assert preservation(statistics.accuracy_change(same, same), good, 0.25) == "preserved"
    assert preservation(statistics.accuracy_change(same[:20], same[:20]), good, 0.25) == "inconclusive"
    assert preservation(Estimate(-0.05, -0.07, -0.03), good, 0.25) == "degraded"
    assert preservation(Estimate(0, -0.01, 0.01), Estimate(0.27, 0.24, 0.3), 0.25) == "uninformative"
    assert preservation(Estimate(), good, 0.25) == "not checked"


def test_a_control_that_lost_a_fifth_is_rarely_called_kept(rng):
    def status(share, gap=6):
        before = effect(rng.normal(gap, gap / 4, 20))
        return control_status(before, effect(share * before.gaps + rng.normal(0, 0.5, 20)).share_of(before))

    assert rate(lambda: status(0.8) == "kept") <= ONE_SIDED
    assert (status(1), status(0.3), status(0.3, gap=1)) == ("kept", "lost", "uninformative")


def test_task_statuses():
    changes = Estimate(0, -0.01, 0.01), Estimate(0.1, 0.02, 0.2), Estimate(0.02, -0.05, 0.1), Estimate()
    assert [*map(verdicts.task_status, changes)] == ["preserved", "degraded", "inconclusive", "not checked"]


def test_an_accuracys_interval_stays_within_the_scale():
    found = statistics.share([1, 1, 1, 1, 0])
    assert (found.value, found.high) == (0.8, 1) and found.low == statistics.mean([1, 1, 1, 1, 0]).low > 0


def test_past_the_units_that_are_resampled_intervals_and_p_values_stay_the_same(monkeypatch):
    values = np.random.default_rng(0).exponential(1, 2600) - 0.97
    found, p = statistics.mean(values), statistics.sign_flip_p(values)
    monkeypatch.setattr(statistics, "_MOST_RESAMPLED", len(values))
    assert astuple(found) == pytest.approx(astuple(statistics.mean(values)), abs=0.002)
    assert 0.01 < p == pytest.approx(statistics.sign_flip_p(values), abs=0.02)


def test_a_share_of_none_or_all_still_has_an_interval():
    assert astuple(statistics.share([0] * 10)) == pytest.approx((0, 0, 1 - 0.025**0.1))
    assert astuple(statistics.share([1] * 4, [*"aabb"])) == pytest.approx((1, 0.025**0.5, 1))
