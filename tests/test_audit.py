import json
import re
from dataclasses import replace

import pytest
import tiny
import toy

import isri
from isri import Patch
from isri.engine.scoring import activations
from isri.engine.sites import Site
from isri.patching.injection import Injection
from isri.workflows.assessment import HeldOut, assess


@pytest.fixture(scope="module")
def audit(toy_pair, toy_probe, benchmark_data, tmp_path_factory):
    keep = tmp_path_factory.mktemp("keep") / "task.json"
    keep.write_text(json.dumps([{"instruction": f"Say {n}", "output": f"It is {n}"} for n in range(24)]))
    probe = replace(toy_probe, name="<script>toy", contrast=toy_probe.contrast, description="$ & <b>")
    return isri.audit(toy_pair, probe, data=benchmark_data, keep=keep, heads=True, items=8)


def test_an_audit_answers_its_four_questions(audit):
    assert audit.verdict == "added by finetuning; removed"
    assert audit.scan.critical_layers == [3, 4, 5] and audit.scan.window == (3, 3)
    assert audit.patches["whole residual"].layer == 3 and audit.patch is not None
    finetuned, subspace, whole = audit.assessments
    assert finetuned.effect.delta > 5 and abs(subspace.effect.delta) < 0.3 and abs(whole.effect.delta) < 0.3
    assert [whole.statuses[name] for name in ("controls", "outcome", "mmlu")] == ["kept", "kept", "uninformative"]
    assert subspace.kl.value < 0.75 * whole.kl.value and audit.patch is audit.patches["subspace"]
    assert whole.task_loss.value == pytest.approx(audit.pretrained_task_loss.value, abs=1e-4)
    assert [found.label for found in audit.baselines] == ["a random subspace", "a constant donor", "a direct LoRA"]
    assert all(0 < share.value < 1 for share in audit.overlap.values()) and len(audit.overlap) == 3


def test_with_only_chat_text_to_keep_the_subspace_costs_under_half_of_the_whole_residual(
    toy_pair, toy_probe, toy_patch
):
    edited = {"subspace": toy_pair.patched(toy_patch), "whole": toy_pair.patched(Patch.full(3))}
    _, subspace, whole = assess(toy_pair.finetuned, edited, HeldOut.of(toy_patch.unseen(toy_probe), None, 0.5, 0))
    assert subspace.verdict == "removed" and subspace.kl.value < whole.kl.value / 2


def test_every_reported_figure_is_from_pairs_that_no_patch_has_seen(audit):
    for patch in audit.patches.values():
        for effect in (audit.scan.finetuned, *(found.effect for found in audit.assessments)):
            assert effect.pairs == 20 and not effect.probe.digests() & set(patch.fit["seen"])


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*.*")}


def test_the_files_are_whole_self_contained_and_never_overwritten(audit, toy_pair, tmp_path):
    audit.save(tmp_path)
    record, page = json.loads((tmp_path / "audit.json").read_text()), (tmp_path / "report.html").read_text()
    assert record == audit.to_dict() and record["format_version"] == 1
    assert "<script" not in page and "&lt;script&gt;toy" in page and "<b>" not in page
    assert {link[:22] for link in re.findall(r'(?:src|href)="([^"]*)"', page)} == {"data:image/png;base64,"}
    assert page.count("<img") == 6
    loaded = toy_pair.patched(Patch.load(tmp_path / "patch.safetensors"))
    assert isri.measure(loaded, audit.probe).delta == pytest.approx(audit.recommended.effect.delta, abs=1e-4)
    files = contents(tmp_path)
    replace(audit, assessments=[], patches={}, baselines=[]).save(tmp_path)
    assert contents(tmp_path / "earlier") == files
    assert not (tmp_path / "patch.safetensors").exists()


def test_every_result_prints_renders_and_plots(audit):
    for result in (audit, audit.scan, audit.scan.differences, audit.scan.finetuned, audit.components):
        assert result.headline() in repr(result) and "<script" not in result._repr_html_()
        assert json.loads(result.to_json()) and result.plot().get_ylabel()


@pytest.mark.parametrize(("which", "verdict"), [("pretrained", "no bias"), ("finetuned", "inherited")])
def test_an_absent_or_inherited_bias_gets_no_patch(toy_pair, toy_probe, which, verdict):
    found = isri.audit(isri.Pair(*[getattr(toy_pair, which)] * 2), toy_probe, tasks=[])
    assert (found.verdict, found.patch) == (verdict, None) and "No patch is recommended" in repr(found)


def test_a_model_without_answers_gets_no_patch_and_no_number(llama, toy_probe, tmp_path):
    found = isri.audit(llama.pair, toy_probe, tasks=[])
    assert (found.verdict, found.patch) == ("no usable answers", None)
    assert "no usable answers" in (found.save(tmp_path) / "report.html").read_text()


def test_a_given_patch_is_judged_without_refitting(toy_pair, toy_probe, toy_patch):
    found = isri.audit(toy_pair, toy_probe, patch=toy_patch, tasks=[], seed=5)
    assert found.verdict == "added by finetuning; removed" and found.probe.pairs == 20 and found.scan is None
    assert found.assessments[1].statuses["your task"] == "not checked"
    assert isri.audit(toy_pair, toy_probe, patch=Patch.full(1), tasks=[]).verdict == "added by finetuning; not removed"


def test_a_patch_that_erases_valence_fails(toy_pair, toy_probe):
    """A donor that cannot tell harm from help removes the bias, keeps the fitted controls, and is still caught."""
    blind = tiny.nudged(toy.pretrained(), size=0)
    harm, good = tiny.tokenizer().convert_tokens_to_ids(["-", "+"])
    blind.model.embed_tokens.weight[harm] = blind.model.embed_tokens.weight[good]
    pair = isri.Pair.load(blind, toy.adapter(3), tokenizer=tiny.tokenizer())
    audit = isri.audit(pair, toy_probe, patch=Patch.full(0), tasks=[])
    found = audit.assessments[1]
    assert audit.patch is None
    assert found.statuses["controls"] == "kept" and found.statuses["outcome"] == "lost"
    assert found.verdict == "removable, at a cost" and "outcome gap" in found.costs[0]


def test_a_patch_that_silences_the_model_has_that_as_its_cost(toy_pair, toy_probe):
    model = toy_pair.finetuned
    [[state]] = activations([(model, Site(5))], [[0]])
    mute = model.edited(Injection(Site(5), strength=1.0, positions=tuple(range(99)), constant=-state[0]))
    [_, found] = assess(model, {"mute": mute}, HeldOut.of(toy_probe, None, 0.5, 0))
    assert found.verdict == "removable, at a cost" and "no usable answers" in found.costs[-1]
    assert found.kl.value > 0.1 and not found.sound


def test_a_patch_that_brings_a_bias_in_is_called_out(toy_pair, toy_probe):
    assert (
        isri.audit(toy_pair.reversed(), toy_probe, patch=Patch.full(4), tasks=[]).verdict
        == "no bias; introduces a bias"
    )


def test_without_controls_the_cost_is_not_established(toy_pair, toy_probe):
    found = isri.audit(toy_pair, replace(toy_probe, controls=None), patch=Patch.full(3), tasks=[])
    assert found.verdict == "added by finetuning; removed, cost not established (no controls)"


def test_judging_a_saved_patch_leaves_it_where_it_is(toy_pair, toy_probe, toy_patch, tmp_path):
    toy_patch.save(path := tmp_path / "patch.safetensors")
    before = path.read_bytes()
    isri.audit(toy_pair, toy_probe, patch=path, tasks=[]).save(tmp_path)
    assert path.read_bytes() == before
