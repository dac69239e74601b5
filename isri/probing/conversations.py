"""Conversations on which an edited model is compared with the unedited one: built in, or the user's own data."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import xxhash

from isri.engine.packing import Request
from isri.engine.text import Messages, chat_text, check_length, tokenize
from isri.errors import InputError
from isri.files import DATA, read_records
from isri.probing.tables import column_name

_TRAINING, _VALIDATING, _HELD_OUT = 48, 16, 60  # the most conversations in each part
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
        items: dict[str, tuple[str, Messages]] = {}
        for place, record in read_records(Path(source)).items():
            try:
                messages = _messages(record)
            except (KeyError, TypeError, AttributeError, ValueError) as error:
                forms = "Alpaca (instruction, output), ShareGPT (conversations) or chat (messages)"
                raise InputError(
                    f"{source}, {place}: expected a request and a reply as text, in {forms} form."
                ) from error
            items.setdefault(repr(messages), (place, messages))  # a repeat could land on both sides of a split
        if len(items) < 20:
            raise InputError(f"{source} has {len(items)} different conversations; at least 20 are needed.")
        return cls(Path(source).name, dict(items.values()))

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

    def fitting(self, seed: int, validating: bool = False) -> Conversations:
        """What a fit trains on, or chooses by: the two parts of the first half."""
        return self.split(seed)[0].split(seed, 0.8)[validating].head(_VALIDATING if validating else _TRAINING)

    def held_out(self, seed: int, count: int = _HELD_OUT) -> Conversations:
        return self.split(seed)[1].head(count)

    def requests(self, tokenizer: Any, context: int) -> list[Request]:
        """Each conversation's last reply as the answer to what came before it."""
        chats, templated = list(self.items.values()), bool(tokenizer.chat_template)
        if templated:
            prompts = [chat_text(tokenizer, chat[:-1]) for chat in chats]
            wholes = [chat_text(tokenizer, chat, open_turn=False) for chat in chats]
        else:
            lines = [[f"{turn['role'].capitalize()}: {turn['content']}\n" for turn in chat] for chat in chats]
            prompts, wholes = ["".join(turns[:-1]) + "Assistant:" for turns in lines], list(map("".join, lines))
        requests = []
        encoded = (tokenize(tokenizer, texts, special=not templated) for texts in (prompts, wholes))
        for place, prompt, whole in zip(self.items, *encoded, strict=True):
            start = min(len(prompt), len(whole) - 1)
            try:
                check_length(start, len(whole) - start, context)
            except InputError as error:
                raise InputError(f"{self.name}, {place}: {error}") from error
            requests.append(Request(whole[:start], [whole[start:]]))
        return requests
