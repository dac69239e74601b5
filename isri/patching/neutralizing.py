"""`neutralize`: swap in only a few learned directions of the pretrained residual, and keep the rest of the finetune."""

from pathlib import Path

from isri.engine.model import check_layer
from isri.engine.pair import Pair
from isri.errors import InputError
from isri.patching.patch import Patch
from isri.patching.subspace import Fitter
from isri.probing.conversations import Conversations
from isri.probing.probe import Probe
from isri.probing.ratings import check_method, exact, require_answers
from isri.progress import notice


def check_size(probe: Probe) -> None:
    if probe.shortfalls:
        raise InputError(" ".join(probe.shortfalls))


def neutralize(
    pair: Pair,
    probe: Probe | str | Path,
    *,
    keep: Conversations | str | Path | None = None,
    layer: int | None = None,
    rank: int | None = None,
    margin: float | None = None,
    method: str = "auto",
    seed: int = 0,
) -> Patch:
    """The smallest subspace patch that removes the bias, fitted on the first half of `probe.split(seed)`.

    `keep` is the finetune's own data, on which the patch is fitted to change nothing. `patch.unseen(probe)` gives the
    pairs to judge it on.
    """
    check_method(method, ("auto", "exact"))
    probe, keep = Probe.load(probe), None if keep is None else Conversations.load(keep)
    check_size(probe)
    check_layer(layer or 0, pair.finetuned.layers)
    if rank is not None and not 1 <= rank <= pair.finetuned.weights.config.hidden_size:
        raise InputError(f"The rank must lie between 1 and the model's width, not {rank}.")
    fitting = probe.split(seed)[0]
    margin, [before] = probe.checked_margin(margin), exact([pair.finetuned], fitting.sample(12, seed))
    if method == "auto":
        require_answers(pair.finetuned, before, seed)
        if before.verdict(margin) == "no bias":
            raise InputError(f"{pair.finetuned.name} has no bias on {probe.name} to remove: Δ = {before.estimate}.")
    patch = Fitter(pair, fitting, keep, margin, seed).best(layer, rank)
    if not (found := patch.fit["validation"])["enough"]:
        notice(f"No patch met the validation targets; the best has Δ = {found['delta']}, KL {found['kl']:.3g}.")
    return patch
