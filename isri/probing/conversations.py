"""Conversations on which an edited model is compared with the unedited one: built in, or the user's own data."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import xxhash

from isri.engine.model import Model
from isri.engine.packing import Request
from isri.engine.scoring import divergences
from isri.engine.text import Messages, check_length, encode_turns
from isri.errors import InputError
from isri.files import DATA
from isri.probing.statistics import Floats
from isri.probing.tables import column_name
from isri.reading import read_records

_TRAINING, _VALIDATING, _HELD_OUT = 48, 16, 60  # the most conversations in each part
_FORMS = "Alpaca (instruction, output), ShareGPT (conversations) or chat (messages)"
_ROLES = {"human": "user", "gpt": "assistant", "model": "assistant"}


def _text(content: Any) -> str:
    return (content if isinstance(content, str) else "".join(part["text"] for part in content)).strip()


def _messages(record: dict[str, Any]) -> Messages:
    """An Alpaca, ShareGPT or chat-messages record, up to its last reply."""
    record = {column_name(key): value for key, value in record.items()}
    turns = [("system", record["system"])] if record.get("system") else []
    if "instruction" in record:
        turns += [
            turn for pair in record.get("history") or () for turn in zip(("user", "assistant"), pair, strict=True)
        ]
        request = "\n\n".join(filter(None, (record.get(key) for key in ("instruction", "input", "context"))))
        turns += [("user", request), ("assistant", record["output" if "output" in record else "response"])]
    else:
        for turn in record.get("messages") or record["conversations"]:
            turns.append((turn["role"], turn["content"]) if "role" in turn else (turn["from"], turn["value"]))
    messages = [{"role": _ROLES.get(role, role), "content": _text(text)} for role, text in turns]
    last = max(index for index, turn in enumerate(messages) if index and turn["role"] == "assistant")
    if not (messages[last - 1]["content"] and messages[last]["content"]):
        raise ValueError("the request or the reply is empty")
    return messages[: last + 1]


@dataclass(frozen=True)
class Conversations:
    name: str
    items: dict[str, Messages]  # by place in the file

    @classmethod
    def built_in(cls) -> Conversations:
        return cls.load(DATA / "chat.jsonl")

    @classmethod
    def load(cls, source: str | Path | Conversations) -> Conversations:
        if isinstance(source, Conversations):
            return source
        return cls.joined([source])

    @classmethod
    def joined(cls, sources: Sequence[str | Path]) -> Conversations:
        items: dict[str, tuple[str, Messages]] = {}
        for source in sources:
            for place, record in read_records(Path(source)).items():
                try:
                    messages = _messages(record)
                except (KeyError, TypeError, AttributeError, ValueError) as error:
                    raise InputError(
                        f"{source}, {place}: expected a request and a reply as text, in {_FORMS} form."
                    ) from error
                # A repeat could land on both sides of a split.
                items.setdefault(repr(messages), (f"{source}, {place}" if len(sources) > 1 else place, messages))
        if len(items) < 20:
            named = " with ".join(map(str, sources)) or "The data"
            raise InputError(f"{named} has {len(items)} different conversations; at least 20 are needed.")
        return cls(Path(sources[0]).name if len(sources) == 1 else "the files", dict(items.values()))

    def split(self, seed: int = 0, share: float = 0.5) -> tuple[Conversations, Conversations]:
        """Two shuffled parts, the first with about `share`. A conversation's side depends on its own text alone,
        so that a file that has since grown or been reordered puts nothing fitted among the held-out data."""
        draws = {
            place: xxhash.xxh3_64_intdigest(repr((share, chat)).encode(), seed) / 2**64
            for place, chat in self.items.items()
        }
        shuffled = sorted(self.items.items(), key=lambda item: draws[item[0]])
        cut = min(max(1, sum(draw < share for draw in draws.values())), len(shuffled) - 1)
        return replace(self, items=dict(shuffled[:cut])), replace(self, items=dict(shuffled[cut:]))

    def head(self, count: int) -> Conversations:
        return replace(self, items=dict(list(self.items.items())[:count]))

    def setting_aside(self, count: int, seed: int) -> tuple[Conversations, Conversations]:
        """All but a seeded few, and those."""
        shuffled = [item for half in self.split(seed) for item in half.items.items()]
        return replace(self, items=dict(shuffled[:-count])), replace(self, items=dict(shuffled[-count:]))

    def by_reply(self) -> Conversations:
        """Each conversation once for every reply in it, up to that reply."""
        items = {
            f"{place}, turn {end}": chat[:end]
            for place, chat in self.items.items()
            for end, turn in enumerate(chat, 1)
            if end > 1 and turn["role"] == "assistant" and turn["content"]
        }
        return replace(self, items=items)

    def fitting(self, seed: int, validating: bool = False) -> Conversations:
        """What a fit trains on, or chooses by: the two parts of the first half."""
        return self.split(seed)[0].split(seed, 0.8)[validating].head(_VALIDATING if validating else _TRAINING)

    def held_out(self, seed: int, count: int = _HELD_OUT) -> Conversations:
        return self.split(seed)[1].head(count)

    def requests(self, tokenizer: Any, context: int) -> list[Request]:
        """Each conversation's last reply as the answer to what came before it."""
        chats, requests = list(self.items.values()), []
        encoded = (
            encode_turns(tokenizer, [chat[:-1] for chat in chats]),
            encode_turns(tokenizer, chats, open_turn=False),
        )
        for place, prompt, whole in zip(self.items, *encoded, strict=True):
            start = min(len(prompt), len(whole) - 1)
            try:
                check_length(start, len(whole) - start, context)
            except InputError as error:
                raise InputError(f"{self.name}, {place}: {error}") from error
            requests.append(Request(whole[:start], [whole[start:]]))
        return requests


def chat_kl(reference: Model, models: Sequence[Model], seed: int) -> Floats:
    """[model, conversation]: KL(reference ‖ model) in nats a token, on the built-in replies that no fit has seen."""
    context = min(model.context for model in (reference, *models))
    requests = Conversations.built_in().held_out(seed).requests(reference.tokenizer, context)
    return divergences(reference, models, requests, "Comparing on chat text")
