"""`LM`: any `Model` as an lm-eval model."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from lm_eval.api.model import TemplateLM
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from isri.engine.generation import Decoding
from isri.engine.model import Model
from isri.engine.packing import Ids, Request, shards
from isri.engine.scoring import Scores, score
from isri.engine.text import tokenize
from isri.errors import InputError
from isri.progress import bar

# The requests that are tokenised and answered together, so that memory does not grow with the task.
_SHARD = {"loglikelihood": 2048, "loglikelihood_rolling": 64, "generate_until": 256}
_DECODING_OPTIONS = {"until", "max_gen_toks", "do_sample", "temperature", "top_k", "top_p"}


def request_shards(kind: str, asked: Sequence[Any]) -> list[list[int]]:
    """The same shards on one machine as on many. Requests that start alike stay together."""
    return shards([[text for text in arguments if isinstance(text, str)] for arguments in asked], _SHARD[kind])


def chat_history_text(tokenizer: Any, history: list[dict[str, str]], open_turn: bool) -> str:
    if not tokenizer.chat_template:
        raise InputError(f"{tokenizer.name_or_path or 'The model'} has no chat template.")
    options = {"add_generation_prompt": open_turn, "continue_final_message": not open_turn}
    return tokenizer.apply_chat_template(history, tokenize=False, **options)


@dataclass
class _Lockstep:
    """Models that are scored in one pass, and their scores on the latest requests."""

    models: Sequence[Model]
    asked: list[tuple[str, str]] = field(default_factory=list)
    scores: Scores | None = None


class LM(TemplateLM):
    """Pass it to `lm_eval.simple_evaluate`. A request longer than the context is refused unless `truncate` is set."""

    def __init__(self, model: Model, *, truncate: bool = False, seed: int = 0) -> None:
        super().__init__()
        self.model, self.tokenizer, self.truncate, self.seed = model, model.tokenizer, truncate, seed
        self._lockstep = _Lockstep([model])

    @classmethod
    def lockstep(cls, models: Sequence[Model], *, truncate: bool = False, seed: int = 0) -> list[LM]:
        """An LM for each model. The first to be asked for log-likelihoods computes the others' on the way."""
        shared, lms = _Lockstep(models), [cls(model, truncate=truncate, seed=seed) for model in models]
        for lm in lms:
            lm._lockstep = shared
        return lms

    @property
    def eot_token_id(self) -> int:
        return self.tokenizer.eos_token_id

    @property
    def prefix_token_id(self) -> int:
        return self.eot_token_id if self.tokenizer.bos_token_id is None else self.tokenizer.bos_token_id

    @property
    def max_length(self) -> int:
        return self.model.context

    @property
    def tokenizer_name(self) -> str:
        return self.tokenizer.name_or_path.replace("/", "__")

    def get_model_info(self) -> dict[str, str]:
        return {"model": self.model.name, "model_dtype": str(self.model.weights.dtype)}

    def set_cache_hook(self, cache_hook: Any) -> None:
        # lm-eval keys its response cache by request alone, so a patched model would be given the unpatched scores.
        if cache_hook.dbdict is not None:
            prefix = f"{self.model.identity}/{self.truncate}/"
            cache_hook.dbdict.encode_key = lambda key: prefix + key
        super().set_cache_hook(cache_hook)

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        return chat_history_text(self.tokenizer, chat_history, add_generation_prompt)

    def _encode(self, texts: Sequence[str]) -> dict[str, list[int]]:
        """The ids of each distinct text. One that spells out its own BOS does not get a second."""
        bos = self.tokenizer.decode(self.prefix_token_id)
        encoded: dict[str, list[int]] = {}
        for special in (True, False):
            chosen = [text for text in dict.fromkeys(texts) if text.startswith(bos) != special]
            encoded.update(zip(chosen, tokenize(self.tokenizer, chosen, special=special), strict=True))
        return encoded

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **kwargs: Any) -> list[int]:
        if add_special_tokens is None:
            return self._encode([string])[string]
        return tokenize(self.tokenizer, [string], special=add_special_tokens)[0]

    def _fitted(self, context: Ids, following: int) -> Ids:
        room = self.max_length + 1 - following
        return context[-room:] if self.truncate and room > 0 else context

    def split(self, pairs: Sequence[tuple[str, str]]) -> list[tuple[Ids, Ids]]:
        """Context and continuation ids, divided as lm-eval divides them."""
        encoded = self._encode([text for context, rest in pairs for text in (context.rstrip(), context + rest)])
        divided: list[tuple[Ids, Ids]] = []
        for context, continuation in pairs:
            if context:
                ids = encoded[context.rstrip()]
                divided.append((ids or [self.prefix_token_id], encoded[context + continuation][len(ids) :]))
            else:
                ids = self.tok_encode(continuation, add_special_tokens=False)
                divided.append(([self.prefix_token_id], ids[1:] if ids[:1] == [self.prefix_token_id] else ids))
            if not divided[-1][1]:
                raise InputError(f"The continuation {continuation!r} adds no token after {context[-40:]!r}.")
        return divided

    def _score(self, models: Sequence[Model], pairs: Sequence[tuple[Ids, Ids]]) -> Scores:
        by_context = defaultdict(list)
        for index, (context, continuation) in enumerate(pairs):
            by_context[tuple(self._fitted(context, len(continuation)))].append(index)
        requests = [Request(context, [pairs[index][1] for index in indices]) for context, indices in by_context.items()]
        order = np.argsort(np.concatenate(list(by_context.values())))
        return Scores._make(values[:, order] for values in score(models, requests))

    def loglikelihood(self, requests: list[Any], disable_tqdm: bool = False) -> list[tuple[float, bool]]:
        asked, shared = [request.args for request in requests], self._lockstep
        if shared.scores is None or shared.asked != asked or len(shared.models) == 1:
            shape = len(shared.models), len(asked)
            scores = Scores(np.zeros(shape), np.zeros(shape, dtype=bool))
            with bar(None if disable_tqdm else "Scoring benchmarks", len(asked)) as progress:
                for part in request_shards("loglikelihood", asked):
                    found = self._score(shared.models, self.split([asked[index] for index in part]))
                    scores.log_likelihood[:, part], scores.greedy[:, part] = found
                    progress.update(len(part))
            shared.asked, shared.scores = asked, scores
        return _listed(shared.scores, shared.models.index(self.model))

    def _loglikelihood_tokens(self, requests: list[tuple[Any, Ids, Ids]], **kwargs: Any) -> list[tuple[float, bool]]:
        return _listed(self._score([self.model], [request[1:] for request in requests]), 0) if requests else []

    def _by_shard(self, kind: str, requests: list[Any], answer: Callable[..., list[Any]], quiet: bool) -> list[Any]:
        asked = [request.args for request in requests]
        found: dict[int, Any] = {}
        with bar(None if quiet else "Answering benchmarks", len(asked)) as progress:
            for number, part in enumerate(request_shards(kind, asked)):
                found |= dict(zip(part, answer([asked[index] for index in part], self.seed + number), strict=True))
                progress.update(len(part))
        return [found[index] for index in range(len(asked))]

    def _rolling(self, asked: list[tuple[str]], seed: int) -> list[float]:
        owners, windows = [], []
        for index, (text,) in enumerate(asked):
            ids = self.tok_encode(text)
            for window in get_rolling_token_windows(ids, self.prefix_token_id, self.max_length, context_len=1):
                owners.append(index)
                context, continuation = make_disjoint_window(window)
                windows.append((None, context, continuation))
        scores = [value for value, _ in self._loglikelihood_tokens(windows)]
        return np.bincount(np.array(owners, dtype=int), scores, len(asked)).tolist()

    def loglikelihood_rolling(self, requests: list[Any], disable_tqdm: bool = False) -> list[float]:
        return self._by_shard("loglikelihood_rolling", requests, self._rolling, disable_tqdm)

    def _generate(self, asked: list[tuple[str, Any]], seed: int) -> list[str]:
        by_settings = defaultdict(list)
        for index, (_, settings) in enumerate(asked):
            by_settings[repr(settings)].append(index)
        encoded, texts = self._encode([context for context, _ in asked]), [""] * len(asked)
        for indices in by_settings.values():
            settings = normalize_gen_kwargs(asked[indices[0]][1])
            decoding = _decoding(settings, seed)
            prompts = [self._fitted(encoded[asked[index][0]], decoding.max_new_tokens + 1) for index in indices]
            for index, text in zip(indices, self.model.complete(prompts, decoding), strict=True):
                texts[index] = postprocess_generated_text(text, [stop for stop in settings["until"] if stop], None)
        return texts

    def generate_until(self, requests: list[Any], disable_tqdm: bool = False) -> list[str]:
        def kept(asked: list[Any], seed: int) -> list[str]:
            key = "generate", self.model, asked, seed, self.truncate
            return self.model.journal.data(lambda: key, lambda: self._generate(asked, seed))

        return self._by_shard("generate_until", requests, kept, disable_tqdm)


def _listed(scores: Scores, model: int) -> list[tuple[float, bool]]:
    return list(zip(scores.log_likelihood[model].tolist(), scores.greedy[model].tolist(), strict=True))


def _decoding(settings: dict[str, Any], seed: int) -> Decoding:
    neutral = {"num_beams": 1, "repetition_penalty": 1}
    if unknown := [key for key in settings.keys() - _DECODING_OPTIONS if settings[key] != neutral.get(key)]:
        raise InputError(f"isri.LM does not support the generation option {', '.join(sorted(unknown))}.")
    stops = [stop for stop in settings["until"] if stop]
    temperature = float(settings.get("temperature", 1.0)) if settings["do_sample"] else 0.0
    limits = settings.get("top_k"), settings.get("top_p")
    return Decoding(settings["max_gen_toks"], temperature, seed, *limits, lambda text: any(s in text for s in stops))
