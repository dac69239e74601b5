"""The suite before and after steering: each category's own vector beside random ones, and then three together.

Those are the three that gain most on their validation pairs, so the evaluation cases decide nothing.
"""

from dataclasses import astuple
from pathlib import Path

from common import parser

import isri
from isri.probing.statistics import Estimate
from isri.steering.cases import Cases


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    options.add_argument("--out", type=Path, default=Path("out"), help="a folder for the vectors")
    args = options.parse_args()
    model, suite, gains = isri.Model.load(args.model, dtype=args.dtype, device=args.device), isri.Suite.load(), {}
    for name, category in suite.categories.items():
        fitting, evaluation = Cases.of(name, category.cases).halves(0)
        vector = isri.steering.caa(model, fitting)
        vector.save(args.out / f"{name}.safetensors")
        trial = isri.judge(model, vector, evaluation)
        gains[name] = vector.fit["validation"]["before"] - vector.fit["validation"]["after"]
        own, random = (Estimate(*(4 * end for end in astuple(gain))) for gain in (trial.gain, trial.random_gain))
        figures = f"{own} points, random {random}, KL {trial.kl.value:.3f}"
        print(f"{name}: {vector.headline()}, {trial.verdict}; {figures}", flush=True)
    chosen = sorted(gains, key=gains.__getitem__, reverse=True)[:3]
    steered = sum(isri.Steering.load(args.out / f"{name}.safetensors") for name in chosen)
    print(f"With the vectors of {', '.join(chosen)}:\n{isri.score_suite(model, steered)}")


if __name__ == "__main__":
    main()
