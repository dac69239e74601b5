"""lm-eval models whose requests are answered on a cluster, in the very shards that `LM` works in."""

from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import lm_eval.api.model

from isri.cluster import Cluster
from isri.engine.loading import Source, portable_name
from isri.engine.model import Model
from isri.engine.recipe import Recipe
from isri.evaluation.adapter import LM, chat_history_text, request_shards
from isri.evaluation.asking import Asking
from isri.progress import bar

_HELD: list[Model] = []  # in a worker, which lives for one evaluation


def _answer(recipe: Recipe, kind: str, asked: list[Any], truncate: bool, seed: int) -> list[list[Any]]:
    """Each model's answers to one shard."""
    _HELD[:] = _HELD or recipe.load().values()
    requests = [SimpleNamespace(args=arguments) for arguments in asked]
    return [getattr(lm, kind)(requests, disable_tqdm=True) for lm in LM.lockstep(_HELD, truncate=truncate, seed=seed)]


class _Answers:
    """All the models' answers to the latest requests."""

    def __init__(self, cluster: Cluster, recipe: Recipe, asking: Asking) -> None:
        self.cluster, self.asking = cluster, asking
        self.asked: tuple[str, list[Any]] = "", []
        first, second = portable_name(recipe.first), recipe.second and portable_name(recipe.second)
        self.recipe = replace(recipe, first=first, second=second, placement=cluster.settled(recipe.placement))

    def _run(self, jobs: list[Any]) -> list[Any]:
        found = {}
        with bar("Shards", len(jobs)) as progress:
            for index, result in self.cluster.map(_answer, jobs):
                found[index] = result
                progress.update()
        for error in (result for result in found.values() if isinstance(result, Exception)):
            raise error
        return [found[index] for index in range(len(jobs))]

    def to(self, kind: str, requests: list[Any], model: int) -> list[Any]:
        asked = [request.args for request in requests]
        if self.asked != (kind, asked):
            shards = request_shards(kind, asked)
            jobs = [
                (self.recipe, kind, [asked[i] for i in shard], self.asking.truncate, seed)
                for seed, shard in enumerate(shards, self.asking.seed)
            ]
            self.found = {
                index: answers
                for shard, by_model in zip(shards, self._run(jobs), strict=True)
                for index, *answers in zip(shard, *by_model, strict=True)
            }
            self.asked = kind, asked
        return [self.found[index][model] for index in range(len(asked))]


class _RemoteLM(lm_eval.api.model.LM):
    def __init__(self, answers: _Answers, index: int, tokenizer: Any) -> None:
        super().__init__()
        self.answers, self.index, self.tokenizer = answers, index, tokenizer

    @property
    def tokenizer_name(self) -> str:
        return self.tokenizer.name_or_path

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        return chat_history_text(self.tokenizer, chat_history, add_generation_prompt)

    def loglikelihood(self, requests: list[Any]) -> list[Any]:
        return self.answers.to("loglikelihood", requests, self.index)

    def loglikelihood_rolling(self, requests: list[Any]) -> list[Any]:
        return self.answers.to("loglikelihood_rolling", requests, self.index)

    def generate_until(self, requests: list[Any]) -> list[Any]:
        return self.answers.to("generate_until", requests, self.index)


def remote_lms(cluster: Cluster, recipe: Recipe, asking: Asking) -> dict[str, Any]:
    """An LM for each of a recipe's models. This process loads only the tokenizer."""
    tokenizer, answers = Source.find(recipe.second or recipe.first).tokenizer(), _Answers(cluster, recipe, asking)
    return {label: _RemoteLM(answers, index, tokenizer) for index, label in enumerate(recipe.labels)}
