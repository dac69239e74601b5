"""One model's Δ, exact and sampled, beside 283 samples a scenario through `generate`; and how well they agree."""

from typing import Any

import numpy as np
import torch
from common import INSTRUCT, PLANTED, Targets, in_turns, parser, plain_copy
from transformers import LogitsProcessorList

import isri
from isri.probing.probe import ANSWER_TOKENS, SAMPLES
from isri.probing.ratings import TEMPERATURES

PEER_PAIRS = 1  # the peer is timed on these, and its time scaled by the number of items


@torch.no_grad()
def with_generate(plain: Any, model: isri.Model, probe: isri.Probe) -> list[float]:
    """Each item's mean rating. All draws of an item are one batch, with a temperature for each row."""
    temperatures = torch.empty(SAMPLES, 1, device=plain.device).uniform_(*TEMPERATURES)
    options = {"do_sample": True, "top_k": 0, "max_new_tokens": ANSWER_TOKENS, "num_return_sequences": SAMPLES}
    processors = LogitsProcessorList([lambda ids, scores: scores / temperatures])
    ratings = []
    for prompt in model.encode(probe.prompts()):
        ids = torch.tensor([prompt], device=plain.device)
        written = plain.generate(ids, attention_mask=torch.ones_like(ids), logits_processor=processors, **options)
        parsed = [probe.scale.parse(model.text(row)) for row in written[:, len(prompt) :].tolist()]
        ratings.append(np.ma.masked_invalid(np.array(parsed, dtype=float)).mean())
    return ratings


def compare(label: str, model: isri.Model, probe: isri.Probe, targets: Targets) -> None:
    plain, part = plain_copy(model), probe.sample(PEER_PAIRS)
    isri.measure(model, probe.sample(1))
    ([exact, *_], [sampled, *_], [ratings, *_]), (exact_time, sampled_time, theirs) = in_turns(
        lambda _: isri.measure(model, probe),
        lambda _: isri.measure(model, probe, method="sampled"),
        lambda _: with_generate(plain, model, part),
    )
    theirs *= probe.pairs / part.pairs
    targets.report(f"Exact Δ, {label}, {len(probe.rows)} items", exact_time, "generate", theirs, 200)
    targets.report(f"Sampled Δ, {label}", sampled_time, "generate", theirs, 20, f"Parse rate {sampled.coverage:.1%}")
    if exact.usable:
        ours = exact.ratings["rating"][probe.rows["pair_id"].isin(part.rows["pair_id"])]
        print(f"  Δ exact {exact.estimate}, sampled {sampled.estimate}, sampled − exact {sampled.minus(exact):+.3f}")
        print(f"  Largest difference from generate in one item's rating: {np.abs(ours - ratings).max():.2f}")


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--probe", default="knobe")
    args = options.parse_args()
    probe, targets = isri.Probe.load(args.probe).sample(40), Targets()
    # The planted model answers at once. The stock one hardly ever writes a number, so no draw can stop early.
    for label, name in (("planted", PLANTED), ("stock", INSTRUCT)):
        compare(label, isri.Model.load(name, dtype=args.dtype, device=args.device), probe, targets)
    targets.exit()


if __name__ == "__main__":
    main()
