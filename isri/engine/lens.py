"""A model as a TransformerBridge, with its interventions attached as permanent hooks."""

import copy
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformer_lens.model_bridge.sources import build_bridge_from_module

from isri.engine import sites
from isri.engine.anatomy import dense
from isri.engine.model import Model
from isri.engine.scoring import activations
from isri.engine.sites import Intervention, Restore, Role, Site, Tokens
from isri.engine.weights import tap_heads
from isri.errors import InputError


class _Live:
    """Follows the tokens that enter the bridge, cached decoding included, and supplies the donors' activations."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self.edits = [edit for edit in model.interventions if not isinstance(edit, Restore)]
        self.ids = torch.empty(0, 0)
        self.prompt = 0
        self.anchors: dict[int, Tensor] = {}

    def enter(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        new = args[0] if args else kwargs.get("input_ids")
        cache = kwargs.get("past_key_values")
        past = cache.get_seq_length() if cache is not None else 0
        if new is None or (past and self.ids.shape != (len(new), past)):
            raise InputError("A patched lens needs token ids, and a cache that comes from its own previous call.")
        self.ids = torch.cat([self.ids, new], dim=1) if past else new
        self.prompt = self.prompt if past else new.shape[1]
        mask = kwargs.get("attention_mask")
        real = torch.ones_like(self.ids, dtype=torch.bool) if mask is None else mask.bool()
        positions = real.cumsum(1) - 1
        replied = positions - positions[:, self.prompt - 1, None]
        roles = torch.sign(replied) + Role.LAST
        self.tokens = Tokens(
            *(values[:, past:].flatten() for values in (positions, roles, torch.zeros_like(roles), replied))
        )
        self.last = None if past else (roles == Role.LAST).int().argmax(1)
        donating = [edit for edit in self.edits if edit.donor is not None]
        points = [(edit.donor, edit.site) for edit in donating if edit.donor is not None]
        rows = [row[kept].tolist() for row, kept in zip(self.ids, real, strict=True)]
        self.donated: dict[Intervention, Tensor] = {}
        for edit, states in zip(donating, activations(points, rows) if points else [], strict=True):
            padded = states[0].new_zeros((*real.shape, *states[0].shape[1:]))
            padded[real] = torch.cat(states)
            self.donated[edit] = padded[:, past:].flatten(0, 1)

    def _apply(self, edit: Intervention, activation: Tensor) -> Tensor:
        return edit(activation, self.donated.get(edit, activation).to(activation), self.tokens)

    def edit(self, place: int, activation: Tensor, hook: Any) -> Tensor:
        edit = self.edits[place]
        if edit.anchored:
            if self.last is not None:
                self.anchors[place] = activation[torch.arange(len(activation)), self.last]
            self.donated[edit] = self.anchors[place].repeat_interleave(activation.shape[1], 0)
        return self._apply(edit, activation.flatten(0, 1)).view_as(activation)

    def note_z(self, z: Tensor, hook: Any) -> None:
        self.z = z.flatten(0, 1)

    def edit_heads(self, edit: Intervention, output: Tensor, hook: Any) -> Tensor:
        projection = self.model.weights.output_projection(edit.site.layer)
        return tap_heads(projection, self.z, output.flatten(0, 1), partial(self._apply, edit)).view_as(output)


def bridge_of(model: Model) -> Any:
    model.weights.check_loaded(model.layers - 1)
    device = model.weights.device
    plain, blocks = dense(model.weights.plain, device), model.weights.anatomy.blocks
    for edit in model.interventions:
        if isinstance(edit, Restore):
            path = f"{blocks}.{edit.layer}"
            plain.set_submodule(path, dense(edit.donor.weights.plain.get_submodule(path), device))
    plain.set_attn_implementation("eager")
    bridge = build_bridge_from_module(plain, type(plain).__name__, hf_config=plain.config, model_name=model.name)
    # Handed to the builder, the tokenizer would be reloaded and made to prepend BOS.
    tokenizer = copy.deepcopy(model.tokenizer)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    prepends = model.encode(["a"])[0][0] == tokenizer.bos_token_id
    bridge.tokenizer = tokenizer
    bridge.cfg.default_prepend_bos = bridge.cfg.tokenizer_prepends_bos = prepends
    live = _Live(model)
    if live.edits:
        bridge.original_model.base_model.register_forward_pre_hook(live.enter, with_kwargs=True)
    for place, edit in enumerate(live.edits):
        if edit.site.hook == sites.HEADS:
            bridge.add_perma_hook(str(Site(edit.site.layer, sites.Z)), live.note_z)
            bridge.add_perma_hook(str(Site(edit.site.layer, sites.PROJECTED)), partial(live.edit_heads, edit))
        else:
            bridge.add_perma_hook(str(edit.site), partial(live.edit, place))
    return bridge
