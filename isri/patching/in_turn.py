"""Scanning a pair that does not fit in memory: the pretrained model runs first, and leaves its residuals on disk."""

import gc
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from isri.engine.anatomy import structural_copy
from isri.engine.journal import Journal
from isri.engine.model import Model
from isri.engine.pair import Pair, PairSource
from isri.engine.placement import Placement
from isri.engine.room import check_room, shortage, size
from isri.engine.scoring import record
from isri.engine.shelf import Tape
from isri.patching.sweep import Scan, scan
from isri.probing.probe import Probe
from isri.probing.ratings import Answers, check_method, measure, requests_of


class Work(NamedTuple):
    """What a pair will be asked for."""

    swept: Sequence[Probe]
    measured: Sequence[Probe] = ()
    method: str = "auto"
    seed: int = 0


def _taped(donor: Model, work: Work) -> Model:
    """A stand-in for the donor in this work, which holds only its embeddings and its first block."""
    tape, layers = Tape(donor.weights.checksum), range(donor.layers)
    needs = dict.fromkeys(work.measured, layers[-1:]) | dict.fromkeys(work.swept, layers)
    for probe, needed in needs.items():
        record(donor, requests_of(donor, probe, Answers.of(donor, probe)), tape, needed)
    donor.weights.tape = tape
    for probe in needs:  # so that the journal has the completions that check an exact rating
        measure(donor, probe, method=work.method, seed=work.seed)
    network = structural_copy(donor.weights.plain)
    del network.get_submodule(donor.weights.anatomy.blocks)[1:]
    for weight in network.parameters():  # as views, these would keep the whole mapped file in memory
        weight.data = weight.data.clone()
    weights = Model.of(network, donor.tokenizer, donor.name).weights
    weights.tape = tape
    weights.stand_for(partial(str, donor.weights.fingerprint))
    return replace(donor, weights=weights)


def _check_turns(source: PairSource, placement: Placement) -> None:
    for turn in source.turns:
        check_room(f"{source.pretrained.name} in turn with {source.finetuned.name}", turn, placement)


def _takes_turns(source: PairSource, placement: Placement) -> bool:
    """Where there is no room for both models, unless one at a time takes no less, as for a shared base."""
    together = source.loads(placement)
    return bool(shortage(together)) and all(size(turn(placement)) < size(together) for turn in source.turns)


def check_fits(source: PairSource, placement: Placement) -> None:
    """Refuse now what `loaded_as_fits` would."""
    (_check_turns if _takes_turns(source, placement) else PairSource.check_room)(source, placement)


@contextmanager
def loaded_in_turn(source: PairSource, placement: Placement, work: Work, parts: Path | None = None) -> Iterator[Pair]:
    """A pair that can do this work, and nothing else, with one model in memory at a time."""
    _check_turns(source, placement)
    with tempfile.TemporaryDirectory() as scratch:
        journal = Journal(parts or Path(scratch))
        donor = _taped(replace(source.donor(placement), journal=journal), work)
        gc.collect()
        finetuned = source.model(source.finetuned, source.finetuned.load(placement.sides()[1]))
        yield Pair(donor, replace(finetuned, journal=journal))


def loaded_as_fits(
    source: PairSource, placement: Placement, work: Work, parts: Path | None = None
) -> AbstractContextManager[Pair]:
    """Both models at once if there is room, and otherwise in turn."""
    if _takes_turns(source, placement):
        return loaded_in_turn(source, placement, work, parts)
    return nullcontext(source.load(placement).keeping(parts))


def scan_in_turn(
    pretrained: Any, finetuned: Any, probe: Probe | str | Path, *, method: str = "auto", seed: int = 0, **placement: Any
) -> Scan:
    """`scan` of two models given by name, in the memory of one. It takes `Pair.load`'s dtype, device and bits."""
    check_method(method, ("auto", "exact"))
    probe, source = Probe.load(probe), PairSource.find(pretrained, finetuned)
    probe.encode(source.tokenizer, source.context)
    with loaded_in_turn(source, Placement(**placement), Work([probe], (), method, seed)) as pair:
        return scan(pair, probe, method=method, seed=seed)
