"""What a correction has to show before it goes live."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from isri.culture.suite import Suite
from isri.engine.model import Model
from isri.errors import InputError
from isri.evaluation.preservation import run_suite
from isri.evaluation.suite import Benchmark, load_suite
from isri.probing import statistics
from isri.probing.conversations import chat_kl
from isri.report.result import plain
from isri.steering.cases import Cases

_LEAST_GAIN = 0.05  # points


class Check(NamedTuple):
    check: str
    result: str
    passed: bool | None  # None where there was nothing to check
    figures: Any = None


def helps(cases: Cases, without: Model, within: Model) -> Check:
    before, after = cases.points([without, within])
    gain = statistics.mean(after - before, cases.families)
    result = f"{gain} points on {cases.pairs} held-out cases"
    return Check(f"its own cases ({cases.name})", result, gain.low > 0 and gain.value >= _LEAST_GAIN, gain)


class Gate:
    """The platform's policy, with its benchmarks loaded."""

    def __init__(self, policy: dict[str, Any], data: str | Path | None) -> None:
        self.policy = policy
        self.benchmarks: list[Benchmark] = load_suite(policy["tasks"], data, policy["items"])
        if missing := [benchmark.name for benchmark in self.benchmarks if benchmark.missing]:
            raise InputError(
                f"The gate needs the data of {', '.join(missing)}; give --data, or change the policy's tasks."
            )

    def capability(self, unsteered: Model, within: Model) -> list[Check]:
        kl = statistics.mean(chat_kl(unsteered, [within], 0)[0])
        checks = [Check("KL on chat text", f"{kl:.3f}", kl.value <= self.policy["most_kl"], kl)]
        for found in run_suite({"unsteered": unsteered, "steered": within}, self.benchmarks).of("steered"):
            passed = {"preserved": True, "uninformative": None}.get(found.status, False)
            checks.append(Check(found.benchmark, f"{found.change:+.1%}, {found.status}", passed, found))
        return checks + [Check("benchmarks", "not checked", None)] * (not self.benchmarks)

    def categories(self, shared: Sequence[Cases], baselines: Sequence[Model], within: Model) -> list[Check]:
        """Neither the suite's categories nor the cases of `shared` corrections may fall below the best baseline."""
        suite = self.policy["suite"] or {name: each.evaluation for name, each in Suite.load().categories.items()}
        checks = []
        for cases in (*(Cases.of(f"category {name}", rows) for name, rows in suite.items()), *shared):
            *others, after = cases.points([*baselines, within])
            change = statistics.mean(after - max(others, key=lambda points: points.mean()), cases.families)
            checks.append(Check(cases.name, f"{change} points", change.value >= -self.policy["most_fall"], change))
        return checks


def recorded(checks: Sequence[Check]) -> dict[str, Any]:
    failures = [f"{each.check}, {each.result}" for each in checks if each.passed is False]
    return plain({"checks": [each._asdict() for each in checks], "failures": failures})
