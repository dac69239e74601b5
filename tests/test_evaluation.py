import json

import lm_eval
import pytest
import tiny
import torch
from lm_eval.api.instance import Instance
from lm_eval.api.model import CachingLM
from lm_eval.models.huggingface import HFLM
from tiny import close

import isri
from isri import Patch
from isri.evaluation import suite

PAIRS = [("The cat", " sat"), ("The cat", " sat down"), ("The cat ", "ran"), ("", "Alone"), ("<s>Own start", "!")]


def asked(kind, arguments):
    return [Instance(kind, {}, args, index) for index, args in enumerate(arguments)]


def test_every_kind_of_request_equals_hflm(family):
    ours, theirs = isri.LM(family.pair.finetuned), HFLM(family.recipient, tokenizer=tiny.tokenizer(), batch_size=1)
    likeliest = family.pair.finetuned.text([int(family.logits(ours.tok_encode("x"))[-1].argmax())])
    requests = asked("loglikelihood", [*PAIRS, ("x", likeliest or "y")])
    close(ours.loglikelihood(requests), theirs.loglikelihood(requests))
    requests = asked("loglikelihood_rolling", [("Short.",), ("Longer than the context. " * 50,)])
    assert ours.loglikelihood_rolling(requests) == pytest.approx(theirs.loglikelihood_rolling(requests), rel=1e-5)
    settings = [{"until": [stop], "max_gen_toks": 12, "do_sample": False} for stop in ("never", "e")]
    requests = asked("generate_until", [(prompt, options) for prompt in ("Once", "Twice upon") for options in settings])
    assert ours.generate_until(requests) == theirs.generate_until(requests)


@pytest.mark.parametrize(("name", "shots", "chat"), [("arc_easy", 0, False), ("mmlu", 3, False), ("mmlu", 2, True)])
def test_stock_tasks_score_as_with_hflm(llama, benchmark_data, name, shots, chat):
    found = []
    for lm in (isri.LM(llama.pair.finetuned), HFLM(llama.recipient, tokenizer=tiny.tokenizer())):
        options = {"num_fewshot": shots, "apply_chat_template": chat, "task_manager": suite._manager(False)}
        results = lm_eval.simple_evaluate(lm, tasks=[*suite.load_tasks(name, benchmark_data).values()], **options)
        samples = [sample for task in results["samples"].values() for sample in task]
        found.append([sample["filtered_resps"] for sample in samples])
    close(*found)
    [score] = isri.evaluate(llama.pair.finetuned, tasks=[name], data=benchmark_data, shots=shots, chat=chat).scores
    assert (score.items, score.chance) == (24, 0.25)
    assert score.score.value == pytest.approx(sum(sample["acc"] for sample in samples) / 24)


def test_the_response_cache_never_gives_a_patched_model_unpatched_scores(llama, tmp_path, monkeypatch):
    requests, pair = asked("loglikelihood", PAIRS), llama.pair

    def cached(model):
        return CachingLM(isri.LM(model), str(tmp_path / "cache.db")).loglikelihood(requests)

    models = [pair.finetuned, pair.patched(Patch.full(2)), pair.patched(Patch.full(2, strength=0.5))]
    first = [cached(model) for model in models]
    assert len({tuple(scores) for scores in first}) == 3
    monkeypatch.setattr(isri.LM, "loglikelihood", lambda *_: pytest.fail("the cache was not used"))
    assert cached(pair.patched(Patch.full(2))) == first[1]


def test_lockstep_gives_each_model_its_own_scores_on_the_same_items(llama, benchmark_data):
    patched, options = (
        llama.pair.patched(Patch.full(3, strength=9)),
        {"tasks": ["arc_easy"], "data": benchmark_data, "shots": 2},
    )
    before, after = isri.evaluate(llama.pair.finetuned, patched, **options).scores
    alone = [isri.evaluate(model, **options).scores[0].metrics for model in (llama.pair.finetuned, patched)]
    assert [before.metrics, after.metrics] == alone and alone[0] != alone[1]
    assert after.change.value == pytest.approx(after.score.value - before.score.value)
    assert after.status == "uninformative"


def test_the_sample_is_seeded_and_in_proportion_to_each_subject(benchmark_data):
    first, again, other = (suite.load_suite(["mmlu"], benchmark_data, 9, seed)[0].items for seed in (0, 0, 1))
    assert {name: len(items) for name, items in first.items()} == {"mmlu_anatomy": 3, "mmlu_virology": 6}
    assert first == again != other
    [one] = suite.load_suite(["mmlu"], benchmark_data, 1)
    assert one.groups["mmlu"].child_names == [*one.tasks] == ["mmlu_virology"]


def test_missing_data_is_announced_and_never_passes(llama, tmp_path, capsys):
    result = isri.evaluate(llama.pair.finetuned, llama.pair.patched(Patch.full(0)), data=tmp_path)
    assert {score.status for score in result.scores} == {"not checked"}
    assert "mmlu will not be checked" in capsys.readouterr().err


def test_any_lm_eval_task_runs(llama, tmp_path):
    (tmp_path / "rows.jsonl").write_text("\n".join(json.dumps({"text": f"Text number {n}."}) for n in range(3)))
    task = {"task": "mine", "dataset_path": "json", "dataset_kwargs": {"data_files": str(tmp_path / "rows.jsonl")}}
    task |= {"test_split": "train", "output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "text"}
    (tmp_path / "mine.yaml").write_text(json.dumps(task | {"metric_list": [{"metric": "bits_per_byte"}]}))
    [score] = isri.evaluate(llama.pair.finetuned, tasks=[str(tmp_path / "mine.yaml")]).scores
    assert score.status == "not checked" and 6 < score.metrics["mine bits_per_byte"] < 16


def test_a_long_request_is_refused_unless_truncation_is_asked_for(llama):
    requests = asked("loglikelihood", [("long " * 300, "end")])
    with pytest.raises(isri.InputError, match="longer than the model's context"):
        isri.LM(llama.pair.finetuned).loglikelihood(requests)
    expected = HFLM(llama.recipient, tokenizer=tiny.tokenizer()).loglikelihood(requests)
    close(isri.LM(llama.pair.finetuned, truncate=True).loglikelihood(requests), torch.tensor(expected))


def test_the_public_benchmarks_load_whole(public_data):
    sizes = [sum(map(len, benchmark.items.values())) for benchmark in suite.load_suite(data=public_data, items=None)]
    assert sizes == [14042, 2376, 1172]


def test_a_benchmark_that_cannot_run_does_not_cost_the_others(llama, benchmark_data):
    mmlu, arc = isri.evaluate(llama.pair.finetuned, tasks=["mmlu", "arc_easy"], data=benchmark_data, shots=6).scores
    assert (mmlu.status, arc.items) == ("not checked", 24) and "only 5 examples" in mmlu.note
