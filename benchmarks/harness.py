"""ARC-Easy and 5-shot MMLU through lm-eval, with isri.LM beside lm-eval's own HFLM."""

from typing import Any

import lm_eval
import numpy as np
import pandas as pd
from common import INSTRUCT, LARGE, Targets, in_turns, parser, plain_copy, timed
from lm_eval.models.huggingface import HFLM
from numpy.typing import ArrayLike

import isri
from isri.evaluation.suite import load_tasks

SUBJECTS = 3  # whole subjects, drawn with seed 0
LARGE_ITEMS = {"arc_easy": 192, "mmlu": 96}  # the first of ARC-Easy, and of the first subject drawn


def run(lm: Any, tasks: dict[str, Any], items: dict[str, list[int]]) -> pd.DataFrame:
    """Each item's accuracy and its choices' log-likelihoods."""
    samples = lm_eval.evaluate(lm, {"tasks": tasks}, samples=items, bootstrap_iters=0)["samples"]
    rows = {
        (name, sample["doc_id"]): [sample["acc"], *(response[0] for response in sample["filtered_resps"])]
        for name in tasks
        for sample in samples[name]
    }
    return pd.DataFrame([dict(enumerate(row)) for row in rows.values()], pd.MultiIndex.from_tuples(rows))


def compare(
    model: isri.Model, tasks: dict[str, Any], shots: int, sizes: tuple[int, ...], most: int | None
) -> tuple[ArrayLike, str, ArrayLike, str]:
    """isri runs every item. HFLM, whose cost for an item does not depend on the others, runs a new sixth a round."""
    for task in tasks.values():
        task.set_config("num_fewshot", shots)

    def every(step: int, start: int = 0) -> dict[str, list[int]]:
        return {name: list(range(len(task.eval_docs))[start:most:step]) for name, task in tasks.items()}

    plain = plain_copy(model)
    peers = [HFLM(plain, tokenizer=model.tokenizer, batch_size=size) for size in sizes]
    for lm in (isri.LM(model), peers[0]):
        run(lm, tasks, every(10**6))
    peer = min(peers, key=lambda lm: timed(lambda: run(lm, tasks, every(32 if most else 60)))[1])
    ([found, *_], parts), (ours, theirs) = in_turns(
        lambda _: run(isri.LM(model), tasks, every(1)), lambda turn: run(peer, tasks, every(6, turn))
    )
    expected = pd.concat(parts)
    same = found.loc[expected.index]
    difference = (same - expected).iloc[:, 1:].abs().stack().mean()
    note = (
        f"{len(found)} items. On the {len(expected)} that both ran: accuracy {same[0].mean():.1%} and "
        f"{expected[0].mean():.1%}, mean difference in log-likelihood {difference:.3f}"
    )
    return ours, f"HFLM (batch {peer.batch_size})", theirs * len(found) / [len(part) for part in parts], note


def main() -> None:
    options = parser(__doc__)
    options.add_argument("tasks", nargs="*", choices=list(LARGE_ITEMS), help="by default both")
    options.add_argument("--data", help="a folder of benchmark data; by default the hub")
    options.add_argument("--large", action="store_true", help="the 1.7B model, on fewer items")
    args = options.parse_args()
    model, targets = (
        isri.Model.load(LARGE[1] if args.large else INSTRUCT, dtype=args.dtype, device=args.device),
        Targets(),
    )
    chosen, most = args.tasks or LARGE_ITEMS, LARGE_ITEMS if args.large else {}
    if "arc_easy" in chosen:
        *times, note = compare(model, load_tasks("arc_easy", args.data), 0, (4, 8, 16, 32), most.get("arc_easy"))
        targets.report("ARC-Easy, zero-shot", *times, 2.5 if args.large else 3, note)
    if "mmlu" in chosen:
        mmlu = load_tasks("mmlu", args.data)
        drawn = np.random.default_rng(0).choice(sorted(mmlu), SUBJECTS, False)
        subjects = {str(name): mmlu[name] for name in drawn[: 1 if args.large else SUBJECTS]}
        *times, note = compare(model, subjects, 5, (1, 2), most.get("mmlu"))
        targets.report(f"MMLU, 5-shot ({', '.join(subjects)})", *times, 5, note)
    targets.exit()


if __name__ == "__main__":
    main()
