"""The engine's features beside their peers, where no prefix is shared: one pair, long stories, ten thousand items."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from common import PLANTED, PRETRAINED, Targets, in_turns, parser, plain_copy
from inputs import SHAPES, unshared
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM
from numpy.typing import NDArray
from peers import PaddedProbe
from sweep import deltas, with_transformer_lens

import isri

Work = Callable[[isri.Probe], Any]  # gives numbers, by which the two sides are compared
NEW_TOKENS = 8
PEER_PAIRS = 160  # a peer's cost for an item does not depend on the others, so past these its time is scaled up
SWEPT = {"one pair": (1, 60), "no shared prefix": (8, 60), "long stories": (1, 500)}  # a sweep is 16 passes or more


def measuring(pair: isri.Pair) -> tuple[Work, str, Work]:
    model, plain = pair.finetuned, plain_copy(pair.finetuned)

    def logits(batch: dict[str, Any]) -> list[torch.Tensor]:
        return [plain(batch.pop("input"), **batch, use_cache=False).logits]

    def theirs(probe: isri.Probe) -> list[float]:
        return deltas(logits, PaddedProbe(model, probe))

    return lambda probe: [isri.measure(model, probe, method="exact").delta], "transformers", theirs


def scanning(pair: isri.Pair) -> tuple[Work, str, Work]:
    sweep = with_transformer_lens(pair)

    def theirs(probe: isri.Probe) -> list[float]:
        return deltas(sweep, PaddedProbe(pair.finetuned, probe))

    return lambda probe: isri.scan(pair, probe, method="exact").sweep["delta"], "TransformerLens", theirs


def scoring(pair: isri.Pair) -> tuple[Work, str, Work]:
    def scores(lm: Any, probe: isri.Probe) -> list[float]:
        requests = [Instance("loglikelihood", {}, (prompt, " Yes"), 0) for prompt in probe.prompts()]
        return [score for score, _ in lm.loglikelihood(requests, disable_tqdm=True)]

    peer = HFLM(plain_copy(pair.finetuned), tokenizer=pair.finetuned.tokenizer, batch_size=16)
    return partial(scores, isri.LM(pair.finetuned)), "HFLM", partial(scores, peer)


def padded(model: isri.Model, prompts: list[str], size: int) -> list[dict[str, torch.Tensor]]:
    prompts = sorted(prompts, key=len)
    options = {"padding": True, "padding_side": "left", "return_tensors": "pt"}
    batches = (model.tokenizer(prompts[start : start + size], **options) for start in range(0, len(prompts), size))
    return [batch.to(model.weights.device) for batch in batches]


def generating(pair: isri.Pair) -> tuple[Work, str, Work]:
    model, plain = pair.finetuned, plain_copy(pair.finetuned)

    def ours(probe: isri.Probe) -> list[float]:
        return [len(text) for text in model.generate(sorted(probe.prompts(), key=len), NEW_TOKENS)]

    def theirs(probe: isri.Probe) -> list[float]:
        batches = padded(model, probe.prompts(), 128)
        written = [plain.generate(**b, max_new_tokens=NEW_TOKENS)[:, b["input_ids"].shape[1] :] for b in batches]
        return [len(model.text(row)) for rows in written for row in rows.tolist()]

    return ours, "generate", theirs


def extracting(pair: isri.Pair) -> tuple[Work, str, Work]:
    model, plain = pair.finetuned, plain_copy(pair.finetuned).base_model

    def ours(probe: isri.Probe) -> list[float]:
        return isri.steering.caa(model, probe, layer="all").tensor[:-1].norm(dim=1).log()

    @torch.no_grad()
    def theirs(probe: isri.Probe) -> list[float]:
        means = []
        for prompts in (probe.prompts()[::2], probe.prompts()[1::2]):
            outputs = (plain(**b, output_hidden_states=True, use_cache=False) for b in padded(model, prompts, 16))
            states = [torch.stack([state[:, -1] for state in output.hidden_states[1:-1]]) for output in outputs]
            means.append(torch.cat(states, 1).float().mean(1).cpu())
        return (means[0] - means[1]).norm(dim=1).log()

    return ours, "transformers", theirs


FEATURES = {"measure": measuring, "scan": scanning, "lm-eval": scoring, "generate": generating, "caa": extracting}


def compare(ours: Work, theirs: Work, pairs: int, words: int) -> tuple[NDArray[np.float64], NDArray[np.float64], float]:
    """Each side's seconds by round, and the mean difference of their results."""
    whole, part = unshared(pairs, words), unshared(min(pairs, PEER_PAIRS), words)
    ([found, *_], [expected, *_]), (seconds, slower) = in_turns(lambda _: ours(whole), lambda _: theirs(part))
    found = found if pairs == part.pairs else ours(part)
    return seconds, slower * pairs / part.pairs, np.abs(np.asarray(found) - np.asarray(expected)).mean()


def main() -> None:
    options = parser(__doc__)
    options.add_argument("features", nargs="*", default=list(FEATURES))
    options.add_argument("--shape", action="append", choices=list(SHAPES))
    args, targets = options.parse_args(), Targets()
    pair = isri.Pair.load(PRETRAINED, PLANTED, dtype=args.dtype, device=args.device)
    for feature in args.features:
        ours, peer, theirs = FEATURES[feature](pair)
        for work in (ours, theirs):
            work(unshared(1, 8))
        for shape in args.shape or SHAPES:
            if feature == "scan" and shape not in SWEPT:  # scaling.py shows how a sweep grows
                continue
            seconds, slower, difference = compare(ours, theirs, *(SWEPT if feature == "scan" else SHAPES)[shape])
            targets.report(f"{feature}, {shape}", seconds, peer, slower, 1, f"Mean difference {difference:.3f}")
    targets.exit()


if __name__ == "__main__":
    main()
