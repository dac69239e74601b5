"""ARC-Easy and 5-shot MMLU through lm-eval, with isri.LM beside lm-eval's own HFLM."""

from typing import Any

import lm_eval
import numpy as np
from common import INSTRUCT, Targets, parser, plain_copy, timed
from lm_eval.models.huggingface import HFLM

import isri
from isri.evaluation.suite import load_tasks

SUBJECTS = 3  # whole subjects, drawn with seed 0


def run(lm: Any, tasks: dict[str, Any], limit: int | None) -> tuple[np.ndarray, np.ndarray]:
    """Every request's log-likelihood, and every item's accuracy."""
    results = lm_eval.evaluate(lm, {"tasks": tasks}, limit=limit, bootstrap_iters=0)
    samples = [sample for name in tasks for sample in results["samples"][name]]
    return np.array([r[0] for s in samples for r in s["filtered_resps"]]), np.array([s["acc"] for s in samples])


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--data", help="a folder of benchmark data; by default the hub")
    options.add_argument("--model", default=INSTRUCT)
    options.add_argument("--arc-items", type=int, default=800)
    args = options.parse_args()
    model = isri.Model.load(args.model, dtype=args.dtype, device=args.device)
    plain, targets = plain_copy(model), Targets()
    mmlu = load_tasks("mmlu", args.data)
    subjects = {str(name): mmlu[name] for name in np.random.default_rng(0).choice(sorted(mmlu), SUBJECTS, False)}
    work = [
        ("ARC-Easy, zero-shot", load_tasks("arc_easy", args.data), 0, args.arc_items, 3, (8, 32, 64)),
        (f"MMLU, 5-shot ({', '.join(subjects)})", subjects, 5, None, 5, (1, 2, 4)),
    ]
    for name, tasks, shots, limit, target, batch_sizes in work:
        for task in tasks.values():
            task.set_config("num_fewshot", shots)
        trial = 4 if shots else 48
        peers = [HFLM(plain, tokenizer=model.tokenizer, batch_size=size) for size in batch_sizes]
        run(peers[0], tasks, 1)
        peer = min(peers, key=lambda lm, tasks=tasks, trial=trial: timed(lambda: run(lm, tasks, trial))[1])
        run(isri.LM(model), tasks, 1)
        (scores, right), ours = timed(lambda tasks=tasks, limit=limit: run(isri.LM(model), tasks, limit))
        (expected, peer_right), theirs = timed(lambda tasks=tasks, limit=limit, peer=peer: run(peer, tasks, limit))
        note = (
            f"Accuracy {right.mean():.1%} and {peer_right.mean():.1%}; "
            f"mean difference in log-likelihood {np.abs(scores - expected).mean():.3f}"
        )
        targets.report(f"{name}, {len(right)} items", ours, f"HFLM (batch {peer.batch_size})", theirs, target, note)
    targets.exit()


if __name__ == "__main__":
    main()
