"""One set of weights, run a block at a time by `transformers`' own modules."""

from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import torch
from accelerate.utils import send_to_device
from einops import einsum
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface

from isri import DEMO
from isri.engine import hashes, sites
from isri.engine.anatomy import Anatomy, head_matrices, structural_copy
from isri.engine.attention import Layout, Memory, attend
from isri.engine.cuda import beside, fuse_norms
from isri.engine.layers import folded, rig
from isri.engine.linear import accelerate_linears, is_small
from isri.engine.pressure import out_of_memory, release_heap
from isri.engine.shelf import Tape
from isri.errors import InputError
from isri.progress import notice

DEMO_NAME = "isri.DEMO"  # in results and files, in the place of where isri happens to be installed
_LEAST_ROOM = 1 / 64

Taps = Mapping[str, Callable[[Tensor], Tensor]]  # by hook name: sees a [token, ...] activation, returns the one to use


class Entry(NamedTuple):
    """What a batch needs to go through the blocks."""

    embedded: Tensor  # [token, d_model]
    arguments: list[tuple[tuple[Any, ...], dict[str, Any]]]  # what `transformers` passes to each block


@dataclass
class _Frame:
    """A run of the model's outer forward, in which blocks only note their arguments."""

    hidden: Tensor | None = None  # given, it stands in for the last block's output
    arguments: list[tuple[tuple[Any, ...], dict[str, Any]]] = field(default_factory=list)


class _BlockCall(NamedTuple):
    layout: Layout
    memory: Memory
    taps: Taps
    rows: Tensor | None


_FRAME: ContextVar[_Frame] = ContextVar("isri_frame")
_CALL: ContextVar[_BlockCall] = ContextVar("isri_block_call")


def _within(variable: ContextVar[Any], value: Any, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    token = variable.set(value)
    try:
        return function(*args, **kwargs)
    finally:
        variable.reset(token)


def _note_arguments(hidden: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    frame = _FRAME.get()
    frame.arguments.append((args, kwargs))
    if frame.hidden is None:
        frame.hidden = hidden
    return frame.hidden


def _tree_attention(module: Any, q: Tensor, k: Tensor, v: Tensor, mask: None, **options: Any) -> tuple[Tensor, None]:
    call = _CALL.get()
    q, k, v = (states[0].transpose(0, 1) for states in (q, k, v))
    k, v = call.memory.extend(k, v, call.layout)
    window, softcap = options.get("sliding_window"), options.get("softcap")
    biased = any(getattr(part, "bias", None) is not None for part in module.children())
    z = attend(q, k, v, call.layout, scale=options["scaling"], window=window, softcap=softcap, biased=biased)
    return (call.taps[sites.Z](z) if sites.Z in call.taps else z)[None], None


AttentionInterface.register("isri_tree", _tree_attention)


def tap_heads(projection: Any, z: Tensor, output: Tensor, tap: Callable[[Tensor], Tensor]) -> Tensor:
    """The attention projection's output after `tap` has seen each head's part of it."""
    heads = z.shape[1]
    parts = einsum(z, head_matrices(projection, heads), "token head d, head d model -> token head model")
    if projection.bias is not None:
        parts = parts + projection.bias / heads
    return output + (tap(parts) - parts).sum(1)


def _tap_projection(heads: int, module: Any, inputs: tuple[Tensor], output: Tensor) -> Tensor:
    taps = _CALL.get().taps
    if sites.HEADS in taps:
        output = tap_heads(folded(module), inputs[0][0].unflatten(-1, (heads, -1)), output[0], taps[sites.HEADS])[None]
    return _tap_output(sites.PROJECTED, module, inputs, output)


def _tap_output(hook: str, module: Any, inputs: Any, output: Any) -> Any:
    taps = _CALL.get().taps
    if hook not in taps:
        return output
    return (taps[hook](output[0][0])[None], *output[1:]) if isinstance(output, tuple) else taps[hook](output[0])[None]


def _mlp_on_rows(forward: Callable[[Tensor], Tensor], hidden: Tensor) -> Tensor:
    rows = _CALL.get().rows
    if rows is None:
        return forward(hidden)
    rows = beside(rows, hidden)
    return torch.zeros_like(hidden).index_copy(1, rows, forward(hidden[:, rows]))


def _to_device(device: torch.device, module: Any, args: Any, kwargs: Any) -> Any:
    return send_to_device((args, kwargs), device)


class Weights:
    """A `transformers` causal language model, split into embedding, blocks and unembedding."""

    def __init__(self, model: Any, name: str, *, trainable: bool = False) -> None:
        self.name = name
        self.plain = structural_copy(model, trainable=trainable)
        self.config = self.plain.config
        self.anatomy = Anatomy.of(self.plain)
        self.dtype: torch.dtype = self.plain.dtype
        self.precision = str(self.dtype).removeprefix("torch.")
        self.device: torch.device = self.plain.device
        self.vocabulary: int = self.plain.get_input_embeddings().weight.shape[0]
        self.room = 1.0  # the share of the usual batch sizes that memory has proved to hold
        self.tape: Tape | None = None  # residuals that stand in for the blocks
        self._whole: Callable[[], str] | None = None
        self._hashes: dict[Callable[[Any], str], tuple[list[int], str]] = {}
        self._rigged = structural_copy(self.plain, trainable=trainable)
        self._rigged.config._attn_implementation = "isri_tree"
        accelerate_linears(self._rigged)
        fuse_norms(self._rigged)
        rig(self._rigged)
        self._blocks = list(self._rigged.get_submodule(self.anatomy.blocks))
        self.devices = [next(block.parameters()).device for block in self._blocks]
        self.frugal = self.device.type == "cpu" and not is_small(self.plain)
        for path, module in self._rigged.named_modules() if self.spread else ():
            own = next(chain(module.parameters(recurse=False), module.buffers(recurse=False)), None)
            if own is not None and not path.startswith(self.anatomy.blocks):
                module.register_forward_pre_hook(partial(_to_device, own.device), with_kwargs=True)
        for block in self._blocks:
            block.forward = _note_arguments
            projection = block.get_submodule(self.anatomy.projections["attn.o"])
            projection.register_forward_hook(partial(_tap_projection, self.config.num_attention_heads))
            for hook, path in self.anatomy.outputs.items():
                block.get_submodule(path).register_forward_hook(partial(_tap_output, hook))
        for block in self._blocks[self.config.num_hidden_layers - 1 :]:
            mlp = block.get_submodule(self.anatomy.projections["mlp.out"].rpartition(".")[0])
            mlp.forward = partial(_mlp_on_rows, mlp.forward)

    @property
    def shown(self) -> str:
        return DEMO_NAME if self.name == str(DEMO) else self.name

    @property
    def spread(self) -> bool:
        return len({weight.device for weight in self.plain.parameters()}) > 1

    def check_loaded(self, layer: int) -> None:
        if layer >= len(self._blocks):
            raise InputError(f"Block {layer} of {self.name} is not in memory; load the pair whole to use it.")

    def shrinking[T](self, attempt: Callable[[], T]) -> T:
        """The result of work whose batches follow `room`, which is halved whenever memory runs out."""
        while True:
            if self.frugal:
                release_heap()
            try:
                return attempt()
            except (RuntimeError, MemoryError) as error:
                if not out_of_memory(error):
                    raise
            if self.room <= _LEAST_ROOM:
                raise InputError(f"{self.name} runs out of memory on the smallest batches; try --bits 8 or --bits 4.")
            self.room /= 2
            notice(f"Memory ran out; going on with batches of {self.room:.0%} of the usual size.")

    def enter(self, ids: Tensor, positions: Tensor) -> Entry:
        frame = _Frame()
        inputs = {"input_ids": ids[None].to(self.device), "position_ids": positions[None].to(self.device)}
        _within(_FRAME, frame, self._rigged.base_model, **inputs, use_cache=False)
        assert frame.hidden is not None
        return Entry(frame.hidden[0], frame.arguments)

    def block(
        self, layer: int, hidden: Tensor, entry: Entry, layout: Layout, memory: Memory, taps: Taps, rows: Tensor | None
    ) -> Tensor:
        """One block on [token, d_model] states. Given `rows`, the last block's output is only right at those."""
        block, device, arguments = self._blocks[layer], self.devices[layer], entry.arguments[layer]
        args, kwargs = arguments if len({*self.devices, self.device}) == 1 else send_to_device(arguments, device)
        call = _BlockCall(layout, memory, taps, rows)

        def run(states: Tensor) -> Tensor:
            return _within(_CALL, call, type(block).forward, block, states[None], *args, **kwargs)[0]

        hidden = hidden.to(device, self.dtype)
        # Where memory is short, the backward pass runs each block again instead of keeping its activations.
        recompute = hidden.requires_grad and (self.frugal or self.room < 1) and not taps and not layout.past
        return checkpoint(run, hidden, use_reentrant=False) if recompute else run(hidden)

    def unembed(self, hidden: Tensor) -> Tensor:
        """The logits of [token, d_model] outputs of the last block."""
        frame = _Frame(hidden.to(self.device, self.dtype)[None])
        unused = torch.zeros((1, 1), dtype=torch.long, device=self.device)
        logits = _within(_FRAME, frame, self._rigged, input_ids=unused, position_ids=unused, use_cache=False).logits
        logits = logits.flatten(0, 1).to(self.device)
        missing = self.vocabulary - logits.shape[1]  # tokens that this model can read but was never taught to write
        return torch.nn.functional.pad(logits, (0, missing), value=-torch.inf) if missing > 0 else logits

    def output_projection(self, layer: int) -> Any:
        return folded(self.plain.get_submodule(f"{self.anatomy.blocks}.{layer}.{self.anatomy.projections['attn.o']}"))

    def _hashed(self, kind: Callable[[Any], str]) -> str:
        versions = [weight._version for weight in self.plain.parameters()]  # the caller may train the shared weights
        if kind not in self._hashes or self._hashes[kind][0] != versions:
            self._hashes[kind] = versions, kind(self.plain)
        return self._hashes[kind][1]

    @property
    def fingerprint(self) -> str:
        return self._whole() if self._whole else self._hashed(hashes.fingerprint)

    @property
    def checksum(self) -> str:
        return self.tape.checksum if self.tape else self._hashed(hashes.checksum)

    def stand_for(self, fingerprint: Callable[[], str]) -> None:
        """Answer to the fingerprint of the whole model of which these are the first blocks."""
        self._whole = fingerprint
