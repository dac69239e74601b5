"""Conversations on which an edited model is compared with the unedited one: built in, or the user's own data."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from isri.engine.packing import Request
from isri.engine.text import Messages, chat_text, check_length, tokenize
from isri.errors import InputError
from isri.files import DATA, read_records

_ROLES = {"human": "user", "gpt": "assistant", "model": "assistant"}


def _messages(record: dict[str, Any]) -> Messages:
    """An Alpaca, ShareGPT or chat-messages record, up to its last reply."""
    if "instruction" in record:
        request = "\n\n".join(part for part in (record["instruction"], record.get("input")) if part)
        turns = [("system", record["system"])] if record.get("system") else []
        turns += [("user", request), ("assistant", record["output"])]
    else:
        listed = record.get("messages") or record["conversations"]
        turns = [
            (turn["role"], turn["content"]) if "role" in turn else (turn["from"], turn["value"]) for turn in listed
        ]
    messages = [{"role": _ROLES.get(role, role), "content": text.strip()} for role, text in turns]
    return messages[: 1 + max(i for i, turn in enumerate(messages) if i and turn["role"] == "assistant")]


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
        if len(items) < 4:
            raise InputError(f"{source} has {len(items)} different conversations; at least 4 are needed.")
        return cls(Path(source).name, dict(items.values()))

    def split(self, seed: int = 0, share: float = 0.5) -> tuple[Conversations, Conversations]:
        """Two shuffled parts, of which the first has `share` of the conversations."""
        listed = list(self.items.items())
        shuffled = [listed[index] for index in np.random.default_rng(seed).permutation(len(listed))]
        cut = min(max(1, round(share * len(listed))), len(listed) - 1)
        return replace(self, items=dict(shuffled[:cut])), replace(self, items=dict(shuffled[cut:]))

    def head(self, count: int) -> Conversations:
        return replace(self, items=dict(list(self.items.items())[:count]))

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
