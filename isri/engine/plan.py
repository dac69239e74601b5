"""Several models run in lockstep, with no block computed twice.

Each model is traced back from what is wanted of it to the steps that produce it. Equal steps are one step, so models
share their work up to the block where they part, a donor runs only up to its deepest patch, and a recipient whose
residual is replaced starts only there.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from torch import Tensor

from isri.engine.attention import Carry, Memory
from isri.engine.cuda import beside
from isri.engine.packing import Batch
from isri.engine.sites import RESID, Intervention, Restore, Role, Site
from isri.engine.weights import Entry, Weights

if TYPE_CHECKING:
    from isri.engine.model import Model

Point = tuple["Model", Site]  # one model's activation at one site, after any edits there


class _Value(NamedTuple):
    step: int
    hook: str = RESID


_Edits = tuple[tuple[Intervention, _Value | None], ...]  # each with the value that its donor supplies


@dataclass(frozen=True)
class _Step:
    """An embedding or a taped residual (no source), a block and its edits, or edits of its output (no weights)."""

    layer: int
    weights: Weights | None
    source: _Value | None = None
    edits: _Edits = ()

    @property
    def needs(self) -> list[_Value]:
        return [value for value in (self.source, *(donated for _, donated in self.edits)) if value is not None]


class Plan:
    """The steps that lead from token ids, and from any `given` activations, to the `wanted` ones."""

    def __init__(
        self, wanted: Sequence[Point], given: Sequence[Point] = (), memory: Callable[[], Memory] = Carry
    ) -> None:
        self._taped = memory is Carry  # a tape holds packs, not decoding steps
        self._steps: dict[_Step, int] = {}
        self._traced: dict[Point, _Value] = {}
        self._wanted = [self._trace(*point) for point in wanted]
        self._given = [self._trace(*point) for point in given]
        steps, pending = list(self._steps), list(self._wanted)
        self._hooks: dict[int, set[str]] = defaultdict(set)
        while pending:
            value = pending.pop()
            if value not in self._given:
                pending += [] if value.step in self._hooks else steps[value.step].needs
                self._hooks[value.step].add(value.hook)
        # Layer by layer, so that only one layer's activations are alive at a time.
        self._order = sorted(((i, steps[i]) for i in self._hooks), key=lambda entry: (entry[1].layer, entry[0]))
        for _, step in self._order:
            if step.weights is not None and step.source is not None:
                step.weights.check_loaded(step.layer)
        self._last_use = {value: index for index, step in self._order for value in step.needs}
        self._memories: dict[int, Memory] = defaultdict(memory)
        self._anchors: dict[tuple[_Value, int], Tensor] = {}  # outlast a prompt's pack, for the decoding steps after it

    def _add(self, step: _Step) -> int:
        return self._steps.setdefault(step, len(self._steps))

    def _trace(self, model: Model, site: Site) -> _Value:
        if (model, site) in self._traced:
            return self._traced[model, site]
        taped = self._taped and model.weights.tape is not None and site.hook == RESID and not model.interventions
        if site.layer < 0 or taped:
            return _Value(self._add(_Step(site.layer, model.weights)))
        weights, inner, outer = model.weights, [], []
        for edit in model.interventions:
            if edit.site.layer != site.layer:
                continue
            if isinstance(edit, Restore):
                weights = edit.donor.weights
            elif edit.site.hook != RESID:
                inner.append((edit, self._donated(edit)))
            else:
                outer.append(edit)
        source = self._trace(model, Site(site.layer - 1))
        value = _Value(self._add(_Step(site.layer, weights, source, tuple(inner))), site.hook)
        for edit in outer if site.hook == RESID else ():
            donated = self._donated(edit)
            if edit.replaces and donated is not None:
                value = donated
            else:
                value = _Value(self._add(_Step(site.layer, None, value, ((edit, donated),))))
        self._traced[model, site] = value
        return value

    def _donated(self, edit: Intervention) -> _Value | None:
        return None if edit.donor is None else self._trace(edit.donor, edit.site)

    def _anchor(self, key: tuple[_Value, int], activation: Tensor, batch: Batch) -> Tensor:
        if (last := batch.roles == Role.LAST).any():
            self._anchors[key] = activation[last]
        return self._anchors[key][batch.owners]

    def run(self, batch: Batch, rows: Tensor | None = None, given: Sequence[Tensor] = ()) -> list[Tensor]:
        """Each wanted activation, at the tokens in `rows` (by default all)."""
        values = dict(zip(self._given, given, strict=True))
        entries: dict[Weights, Entry] = {}
        results: dict[_Value, Tensor] = {}
        wanted = set(self._wanted)

        def keep(value: _Value, activation: Tensor) -> None:
            if value in self._last_use:
                values[value] = activation
            if value in wanted:
                results[value] = activation if rows is None else activation[beside(rows, activation)]

        def tap(value: _Value, step: _Step, activation: Tensor) -> Tensor:
            for place, (edit, donated) in enumerate(step.edits):
                if edit.site.hook == value.hook:
                    other = activation if donated is None else values[donated].to(activation)
                    other = self._anchor((value, place), activation, batch) if edit.anchored else other
                    activation = edit(activation, other, batch.tokens(activation))
            keep(value, activation)
            return activation

        for value, activation in list(values.items()):
            keep(value, activation)
        for index, step in self._order:
            if step.weights is not None and step.weights not in entries:
                entries[step.weights] = step.weights.enter(batch.ids, batch.positions)
            if step.weights is None:
                assert step.source is not None
                tap(_Value(index), step, values[step.source])
            elif step.layer < 0:
                keep(_Value(index), entries[step.weights].embedded)
            elif step.source is None:
                assert step.weights.tape is not None
                keep(_Value(index), step.weights.tape.read(*batch.place or ("", 0), len(batch.ids), step.layer))
            else:
                hooks = (self._hooks[index] | {edit.site.hook for edit, _ in step.edits}) - {RESID}
                taps = {hook: partial(tap, _Value(index, hook), step) for hook in hooks}
                context = entries[step.weights], batch.layout, self._memories[index], taps, rows
                keep(_Value(index), step.weights.block(step.layer, values[step.source], *context))
            for value in step.needs:
                if self._last_use[value] == index:
                    values.pop(value, None)
        return [results[value] for value in self._wanted]
