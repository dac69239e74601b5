"""`isri eval` under lm-eval's own flags, beside lm-eval's own command."""

import json
import sys

import pytest
import tiny
from lm_eval.__main__ import cli_evaluate
from lm_eval.tasks import TaskManager

KINDS = {
    "choose": {"output_type": "multiple_choice", "doc_to_choice": "options", "doc_to_target": "right"},
    "write": {"output_type": "generate_until", "generation_kwargs": {"until": ["\n"], "max_gen_toks": 3}},
    "read": {"output_type": "loglikelihood_rolling", "doc_to_text": "", "num_fewshot": 0},
    "risky": {"output_type": "generate_until", "unsafe_code": True},
}


@pytest.fixture
def folder(tmp_path, llama, monkeypatch):
    """A model, and a group of tasks of every kind."""
    rows = [{"text": f"Twice {n}?", "options": ["ab", "c", f"{n}"], "right": n % 3, "word": "abc"} for n in range(9)]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (tasks := tmp_path / "tasks").mkdir()
    common = {"dataset_path": "json", "dataset_kwargs": {"data_files": str(tmp_path / "rows.jsonl")}}
    common |= {"test_split": "train", "doc_to_text": "text", "doc_to_target": "word"}
    for name, own in KINDS.items():
        (tasks / f"{name}.yaml").write_text(json.dumps({"task": f"own_{name}"} | common | own))
    group = {"group": "ours", "task": ["own_choose"], "aggregate_metric_list": [{"metric": "acc"}]}
    (tasks / "group.yaml").write_text(json.dumps(group))
    tiny.saved(llama.recipient, tmp_path / "model")
    monkeypatch.chdir(tmp_path)
    start = TaskManager.__init__  # indexing lm-eval's own thousands of tasks would take seconds each time
    monkeypatch.setattr(
        TaskManager, "__init__", lambda self, **given: start(self, **given | {"include_defaults": False})
    )
    return tmp_path


def written(folder, kind):
    return [
        json.loads(line) for path in sorted(folder.rglob(f"samples_{kind}*")) for line in path.read_text().splitlines()
    ]


@pytest.mark.parametrize(
    "flags",
    [
        "--tasks ours own_write own_read --num_fewshot 2 --limit 5 --seed 3 --gen_kwargs max_gen_toks=6",
        "-t own_ch*,own_write -f 1 -L 0.5 --apply_chat_template --system_instruction Hi --fewshot_as_multiturn no",
        '--tasks own_choose --samples {"own_choose":[1,4]} --apply_chat_template --num_fewshot 2',
    ],
)
def test_one_command_line_gives_lm_evals_own_prompts_answers_and_files(folder, command, monkeypatch, flags):
    words = f"--model hf --model_args pretrained=model,dtype=float32 {flags} --include_path tasks".split()
    words += ["--batch_size", "1", "--device", "cpu", "--log_samples", "--output_path"]
    status, out, err = command("eval", *words, "ours", "--json")
    assert status == 0, err
    monkeypatch.setattr(sys, "argv", ["lm-eval", "run", *words, "theirs"])
    cli_evaluate()
    ours, theirs = (json.loads(next((folder / side).rglob("results_*")).read_text()) for side in ("ours", "theirs"))
    assert ours["results"].keys() == theirs["results"].keys()
    for key in ("n-shot", "n-samples", "task_hashes"):  # the hashes are of the prompts
        assert ours[key] == theirs[key]
    printed = {task: found for score in json.loads(out)["scores"] for task, found in score["harness"].items()}
    for task, figures in theirs["results"].items():
        assert ours["results"][task].keys() == figures.keys()
        assert all(
            ours["results"][task][k] == pytest.approx(v, 1e-4) for k, v in figures.items() if isinstance(v, float)
        )
        assert printed[task] and all(
            v == pytest.approx(figures[f"{k},none"], rel=1e-4) for k, v in printed[task].items()
        )
    answers = ([row["resps"] for row in written(folder / side, "own_write")] for side in ("ours", "theirs"))
    assert next(answers) == next(answers)


def test_a_pair_gets_a_file_for_each_model_and_never_the_others_cached_scores(result, benchmark_data, tmp_path):
    line = f"eval PAIR --layer 3 --strength 9 --data {benchmark_data} --tasks mmlu --num-fewshot 1 --use_cache kept"
    first, again = result(f"{line} --output_path out -s"), result(line)
    before, after = (written(tmp_path / "out" / side, "mmlu") for side in ("finetuned", "patched"))
    assert first == again and len(before) == 24 and before[0]["resps"] != after[0]["resps"]
    assert first["scores"][1]["harness"]["mmlu"]["acc"] == pytest.approx(sum(row["acc"] for row in after) / 24)


def test_a_pair_is_asked_alike_and_compared_on_one_metric_whatever_a_task_does(folder, result):
    (folder / "tasks/own.py").write_text(
        "import random\nseen = []\ndef text(doc): return str(random.random())\n"
        "def judge(doc, answers): seen.append(1); return {'bleu': 50.0 * (len(seen) > 9), 'right': 1.0}"
    )
    task = json.loads((folder / "tasks/write.yaml").read_text()) | {"task": "odd", "fewshot_split": "train"}
    task["metric_list"] = [{"metric": m, "aggregation": "mean", "higher_is_better": True} for m in ("bleu", "right")]
    (folder / "broken.yaml").write_text(json.dumps(task | {"task": "broken", "doc_to_text": "{{misspelt}}"}))
    lines = [f"{key}: {json.dumps(value)}" for key, value in task.items() if key != "doc_to_text"]
    functions = ["doc_to_text: !function own.text", "process_results: !function own.judge"]
    (folder / "tasks/odd.yaml").write_text("\n".join(lines + functions))
    scores = result("eval PAIR --layer 2 -t tasks/odd.yaml broken.yaml -f 2 --seed None -o out -s")["scores"]
    assert [score["metric"] or score["status"] for score in scores] == ["right"] * 2 + ["not checked"] * 2
    before, after = ([row["arguments"] for row in written(folder / "out" / s, "odd")] for s in ("finetuned", "patched"))
    assert before == after and len(before) == 9


def test_local_data_serves_the_groups_and_tags_of_mmlu_and_arc(result, benchmark_data):
    scores = result(f"eval BASE --data {benchmark_data} --tasks ai2_arc mmlu_stem")["scores"]
    assert [score["items"] for score in scores] == [48, 8]


def test_a_config_file_predictions_alone_and_truncation(folder, run, result):
    config = {"tasks": ["own_write"], "include_path": "tasks", "predict_only": True, "output_path": "out"}
    (folder / "run.yaml").write_text(json.dumps(config))
    assert result("eval model --config run.yaml --write_out")["scores"][0]["status"] == "not checked"
    assert len(written(folder / "out", "own_write")) == 9
    long = f"eval model --tasks tasks/choose.yaml --system_instruction {'a' * 1100}"
    assert (
        "longer than the model's context" in run(long).err and result(f"{long} --truncate")["scores"][0]["items"] == 9
    )


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("model --nonsense", "Unrecognized arguments: --nonsense"),
        ("model --limit many", "invalid float value"),
        ("model --limit 0", "must be above 0"),
        ("model --seed -1", "cannot be negative"),
        ("model --verbosity loud", "Unknown level"),
        ("model --include_path absent", "no folder absent"),
        ("--model_args pretrained=model,peft=tasks", "Cannot find a model"),
        ("model --tasks tasks/write.yaml --gen_kwargs temperature=hot", "could not convert"),
        ("model --limit 2 --items 2", "Give one of"),
        ("model --log_samples", "Specify --output_path"),
        ("model --cache_requests", "pickle"),
        ("model --wandb_args project=x", "sends results nowhere"),
        ("model --use_cache a --ray b", "only the workers see"),
        ("--model vllm --model_args pretrained=model", "cannot be vllm"),
        ("--model_args pretrained=model,revision=old", "not revision"),
        ("--tasks arc_easy model", "before --tasks"),
        ("model --tasks absent", "Tasks not found: absent"),
        ('model --tasks tasks/choose.yaml --samples {"own_choose":[9]}', "has 9 items"),
        ("model --tasks tasks/risky.yaml", "--confirm_run_unsafe_code"),
    ],
)
def test_a_bad_flag_exits_2_and_names_its_cause(folder, run, line, message):
    status, out, err = run(f"eval {line}")
    assert (status, out) == (2, "") and message in err
