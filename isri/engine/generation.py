"""Cached, batched decoding. Rows that have written the same tokens so far are one node of the tree."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from isri.engine.attention import Cache, step_layout
from isri.engine.packing import Batch, Ids, Request, Slots, single_pack
from isri.engine.plan import Plan
from isri.engine.sites import Role
from isri.errors import InputError
from isri.progress import bar

if TYPE_CHECKING:
    from isri.engine.model import Model

_CACHE_BYTES = 2**30  # the keys and values of one batch of a small model on the CPU
_LARGEST_BATCH = 1024
_BLOCK = 256  # tokens whose probabilities are summed together when sampling


@dataclass(frozen=True)
class Decoding:
    """How tokens are picked. A temperature of 0 is greedy; there may be one for each row."""

    max_new_tokens: int
    temperature: float | NDArray[np.float64] = 0.0
    seed: int = 0
    top_k: int | None = None
    top_p: float | None = None
    done: Callable[[str], bool] | None = None  # sees a row's text so far, and may end it
    period: int | None = None  # rows this far apart draw the same random numbers

    def __post_init__(self) -> None:
        if self.max_new_tokens < 1:
            raise InputError(f"max_new_tokens must be at least 1, not {self.max_new_tokens}.")
        if not np.all(np.asarray(self.temperature) >= 0):
            raise InputError(f"The temperature must be 0 or more, not {self.temperature}.")


class _Node(NamedTuple):
    path: Slots
    written: tuple[int, ...]
    rows: list[int]
    owner: int  # its prompt's place in the batch


def _sample(logits: Tensor, temperatures: Tensor, uniform: Tensor, decoding: Decoding) -> Tensor:
    """Invert each row's distribution at `uniform`: first to a block of tokens, then within the block."""
    weights = logits.sub_(logits.amax(-1, keepdim=True)).div_(temperatures[:, None].clamp(min=1e-6)).exp_()
    if decoding.top_k:
        weights *= weights >= weights.topk(min(decoding.top_k, weights.shape[1])).values[:, -1:]
    if decoding.top_p is not None and decoding.top_p < 1:
        ordered = weights.sort(descending=True).values
        needed = (ordered.cumsum(-1) < decoding.top_p * ordered.sum(-1, keepdim=True)).sum(-1, keepdim=True)
        weights *= weights >= ordered.gather(1, needed.clamp(max=weights.shape[1] - 1))
    if excess := -weights.shape[1] % _BLOCK:
        weights = torch.nn.functional.pad(weights, (0, excess))
    blocks = weights.unflatten(1, (-1, _BLOCK))

    def invert(masses: Tensor, share: Tensor) -> Tensor:
        totals = masses.double().cumsum(-1)
        return torch.searchsorted(totals, share[:, None] * totals[:, -1:], right=True)[:, 0]

    block = invert(blocks.sum(-1), uniform[:, 0])
    return block * _BLOCK + invert(blocks[torch.arange(len(block)), block], uniform[:, 1])


def _pick(
    model: Model, hidden: Tensor, nodes: list[_Node], temperatures: Tensor, uniform: Tensor, decoding: Decoding
) -> Iterator[tuple[int, int, int]]:
    """Each row's node, the row, and its next token."""
    size = max(8, (2**20 if hidden.is_cpu else 2**26) // model.weights.vocabulary)
    for start in range(0, len(nodes), 8 * size):
        logits = model.weights.unembed(hidden[start : start + 8 * size]).float()
        members = [(i, row) for i, node in enumerate(nodes[start : start + 8 * size]) for row in node.rows]
        for owners, rows in (chunk.T for chunk in torch.tensor(members).split(size)):
            if temperatures[rows].any():
                settings = temperatures[rows].to(logits), uniform[rows].to(logits.device)
                tokens = _sample(logits.index_select(0, owners.to(logits.device)), *settings, decoding)
            else:
                tokens = logits[owners].argmax(-1)
            yield from zip((owners + start).tolist(), rows.tolist(), tokens.tolist(), strict=True)


def _batches(model: Model, prompts: Sequence[Ids | Request], new_tokens: int) -> Iterator[dict[Request, list[int]]]:
    """The rows of each distinct prompt, in batches whose keys and values fit the budget."""
    rows = defaultdict(list)
    for row, prompt in enumerate(prompts):
        request = prompt if isinstance(prompt, Request) else Request(prompt)
        rows[request._replace(prompt=tuple(request.prompt))].append(row)
    config, weights = model.weights.config, model.weights
    share = getattr(config, "num_key_value_heads", config.num_attention_heads) / config.num_attention_heads
    slot_bytes = 2 * model.layers * config.hidden_size * share * weights.dtype.itemsize
    share = 8 if weights.device.type != "cpu" else 1 / 4 if weights.frugal else 1
    budget = weights.room * share * _CACHE_BYTES / slot_bytes
    batch: dict[Request, list[int]] = {}
    slots = prefill = count = 0
    for request in rows:
        model.check_length(len(request.prompt), new_tokens)
    for request in sorted(rows):
        for start in range(0, len(rows[request]), _LARGEST_BATCH):
            members = rows[request][start : start + _LARGEST_BATCH]
            needed = len(request.prompt) + len(members) * new_tokens
            full = slots + needed > budget or prefill > 8 * model.token_budget or count + len(members) > _LARGEST_BATCH
            if batch and full:
                yield batch
                batch, slots, prefill, count = {}, 0, 0, 0
            batch[request] = members
            slots, prefill, count = slots + needed, prefill + len(request.prompt), count + len(members)
    if batch:
        yield batch


@torch.no_grad()
def decode(model: Model, prompts: Sequence[Ids | Request], decoding: Decoding) -> Iterator[tuple[list[int], Ids, bool]]:
    """As tokens are written: some rows, all the new ids that they have so far, and whether they have ended.

    A row's random numbers depend on the seed, its index and the step alone, never on how rows are batched.
    """
    temperatures = torch.tensor(np.broadcast_to(decoding.temperature, len(prompts)), dtype=torch.float32)
    uniform, period = np.zeros((len(prompts), 2)), decoding.period or len(prompts)
    for batch in _batches(model, prompts, decoding.max_new_tokens):
        plan = Plan([model.output], memory=Cache)
        pack, members = single_pack(list(batch)), list(batch.values())
        nodes = [_Node(path, (), members[pack.requests[place]], place) for place, path in enumerate(pack.prompts)]
        variants = pack.variants[pack.last]
        [hidden], slots = plan.run(pack, pack.last), len(pack.ids)
        sampled = [row for rows in members for row in rows] if temperatures.any() else []
        draws = [
            np.random.default_rng([decoding.seed, row % period]).random((decoding.max_new_tokens, 2)) for row in sampled
        ]
        by_step = np.reshape(draws, (len(sampled), decoding.max_new_tokens, 2))
        for step in range(decoding.max_new_tokens):
            uniform[sampled] = by_step[:, step]
            children = defaultdict(list)
            for owner, row, token in _pick(model, hidden, nodes, temperatures, torch.from_numpy(uniform), decoding):
                children[owner, token].append(row)
            growing: list[_Node] = []
            for (owner, token), rows in children.items():
                stopped = token in model.stop_ids
                so_far = nodes[owner].written + (() if stopped else (token,))
                ended = stopped or step + 1 == decoding.max_new_tokens
                ended = ended or (decoding.done is not None and decoding.done(model.text(so_far)))
                yield rows, so_far, ended
                if not ended:
                    path = np.append(nodes[owner].path, slots + len(growing))
                    growing.append(_Node(path, so_far, rows, nodes[owner].owner))
            if not (nodes := growing):
                break
            ids = torch.tensor([node.written[-1] for node in nodes])
            positions = torch.tensor([len(node.path) - 1 for node in nodes])
            layout = step_layout([node.path for node in nodes], slots)
            roles, owners = torch.full_like(ids, Role.ANSWER), torch.tensor([node.owner for node in nodes])
            [hidden] = plan.run(
                Batch(ids, positions, roles, variants[owners], torch.full_like(ids, step + 1), owners, layout)
            )
            slots += len(nodes)


def written(model: Model, prompts: Sequence[Ids | Request], decoding: Decoding, label: str | None = None) -> list[Ids]:
    """The new ids after each prompt."""

    def write() -> list[Ids]:
        found: list[Ids] = [()] * len(prompts)
        with bar(label, len(prompts)) as progress:
            for rows, ids, ended in decode(model, prompts, decoding):
                for row in rows if ended else ():
                    found[row] = ids
                progress.update(len(rows) * ended)
        return found

    return model.weights.shrinking(write)
