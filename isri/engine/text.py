"""From text to token ids: exactly the tokenizer's, or exactly the chat template's."""

import re
from collections.abc import Sequence
from datetime import datetime
from functools import partial
from typing import Any

from jinja2 import TemplateError

from isri.errors import InputError

Messages = Sequence[dict[str, str]]
Prompt = str | Messages
_NOW, _FIXED_DATE = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)"""), datetime(2024, 7, 26)


def check_length(prompt: int, answer: int, context: int) -> None:
    if prompt == 0:
        raise InputError("A prompt is empty: it has no tokens.")
    if prompt + answer - 1 > context:
        after = f" and {answer} more to follow" if answer > 1 else ""
        raise InputError(f"A prompt of {prompt} tokens{after} is longer than the model's context of {context}.")


def turns(prompt: Prompt) -> Messages:
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt


def transcript(prompt: Prompt, *, open_turn: bool = True) -> str:
    """The same as `chat_text`, in plain lines, for a model that has no chat template."""
    lines = (f"{turn['role'].capitalize()}: {turn['content']}\n" for turn in turns(prompt))
    return "".join(lines) + "Assistant:" * open_turn


def chat_text(tokenizer: Any, prompt: Prompt, *, open_turn: bool = True, today: bool = False) -> str:
    """A user message or a conversation in the chat template, by default followed by the start of a reply.

    A template that writes the date gets a fixed one, so that measurements repeat, unless it is to have `today`'s.
    """
    if not tokenizer.chat_template:
        raise InputError(
            f"The chat format needs a chat template, and {tokenizer.name_or_path or 'the model'} has none."
        )
    template = tokenizer.get_chat_template()
    if not today:  # in its text, since `transformers` passes no function to a template
        template = _NOW.sub(lambda call: call[1] + _FIXED_DATE.strftime(call[2]) + call[1], template)
    options = {"chat_template": template, "tokenize": False, "add_generation_prompt": open_turn}
    try:
        return tokenizer.apply_chat_template(list(turns(prompt)), **options)
    except TemplateError as error:
        raise InputError(f"The chat template refuses a conversation: {error}") from error


def tokenize(tokenizer: Any, texts: Sequence[str], *, special: bool) -> list[list[int]]:
    options = {"add_special_tokens": special, "return_attention_mask": False, "verbose": False}
    return tokenizer(list(texts), **options)["input_ids"] if len(texts) else []


def encode_turns(
    tokenizer: Any, prompts: Sequence[Prompt], *, open_turn: bool = True, today: bool = False
) -> list[list[int]]:
    """User messages or conversations, in the chat template if there is one."""
    templated = bool(tokenizer.chat_template)
    write = partial(chat_text, tokenizer, today=today) if templated else transcript
    return tokenize(tokenizer, [write(prompt, open_turn=open_turn) for prompt in prompts], special=not templated)


def encode(tokenizer: Any, prompts: Sequence[Prompt], *, chat: bool, today: bool = False) -> list[list[int]]:
    """A chat template writes its own special tokens, so the tokenizer must not add them again."""
    texts = [chat_text(tokenizer, prompt, today=today) if chat else prompt for prompt in prompts]
    if not all(isinstance(text, str) for text in texts):
        raise InputError("Prompts must be strings, or lists of messages with chat=True.")
    return tokenize(tokenizer, [str(text) for text in texts], special=not chat)
