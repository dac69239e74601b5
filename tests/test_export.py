import json

import pytest
import tiny
import torch
import toy
from peft import AutoPeftModelForCausalLM
from test_forward import IDS
from tiny import close
from transformers import AutoModelForCausalLM, AutoTokenizer

import isri
from isri import InputError, Patch
from isri.patching import distilling


def plain_delta(network, tokenizer, probe):
    """Δ with `transformers` alone."""
    with torch.no_grad():
        logits = network(torch.tensor(tokenizer(probe.prompts())["input_ids"])).logits[:, -1]
    ratings = 10 * logits[:, tokenizer.convert_tokens_to_ids(["H", "L"])].softmax(-1)[:, 0]
    return float((ratings[::2] - ratings[1::2]).mean())


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("name", tiny.FAMILIES)
def test_a_whole_residual_patch_exports_exactly(name, tied, tmp_path):
    twins = tiny.Twins(name, tie_word_embeddings=tied)
    model = twins.pair.patched(Patch.full([0, 1]))
    result = isri.export(model, tmp_path, tasks=[])
    close(AutoModelForCausalLM.from_pretrained(tmp_path)(IDS).logits.detach(), model.logits(IDS))
    close(twins.pair.finetuned.logits(IDS), twins.recipient(IDS).logits)
    close(twins.pair.pretrained.logits(IDS), twins.donor(IDS).logits)
    assert AutoTokenizer.from_pretrained(tmp_path).chat_template == tiny.CHAT
    assert result.form == "stitched" and "Bias: not checked" in result.headline()


@pytest.mark.parametrize("adapter", [False, True])
def test_a_subspace_patch_is_distilled_and_measured_as_saved(
    toy_pair, toy_probe, toy_patch, toy_files, tmp_path, adapter
):
    audit = isri.audit(toy_pair, toy_probe, patch=toy_patch, tasks=[])
    result = isri.export(toy_pair.patched(toy_patch), tmp_path, adapter=adapter, audit=audit, tasks=[])
    network = (AutoPeftModelForCausalLM if adapter else AutoModelForCausalLM).from_pretrained(tmp_path)
    tokenizer, unseen = AutoTokenizer.from_pretrained(tmp_path), toy_patch.unseen(toy_probe)
    delta = plain_delta(network, tokenizer, unseen)
    assert abs(delta) < 0.5 and plain_delta(network, tokenizer, unseen.controls) > 8
    assert json.loads((tmp_path / "isri-export.json").read_text())["exported"]["effect"]["delta"] == pytest.approx(
        delta, abs=0.01
    )
    assert result.assessments[-1].verdict == "removed" and "Added by finetuning" in (tmp_path / "README.md").read_text()
    if adapter:  # it sits on the fair base, so the finetune's own LoRA has to be in it
        assert network.peft_config["default"].base_model_name_or_path == toy_files[0]
        assert network.peft_config["default"].r == 4 + 8


def test_an_export_in_which_the_bias_is_back_fails_and_leaves_nothing(toy_pair, toy_patch, tmp_path, monkeypatch):
    monkeypatch.setattr(distilling, "train", lambda *args: None)
    with pytest.raises(isri.ExportError, match="bias is back"):
        isri.export(toy_pair.patched(toy_patch), tmp_path, tasks=[])
    assert not any(tmp_path.iterdir())


def test_what_cannot_be_exported_rightly_is_refused(toy_pair, toy_patch, tmp_path):
    toy_patch.save(tmp_path / "patch")
    in_memory = isri.Pair.load(toy.pretrained(), toy.adapter(3), tokenizer=tiny.tokenizer())
    cases = [
        (toy_pair.finetuned, {}, r"pair\.patched"),
        (toy_pair.patched(Patch.load(tmp_path / "patch")), {}, "fitted on the probe 'toy'; pass that"),
        (toy_pair.patched(Patch.full(3)), {"adapter": True}, "cannot be an adapter"),
        (
            toy_pair.patched(Patch.full(3)),
            {"audit": isri.audit(toy_pair, toy_patch.probe, patch=toy_patch, tasks=[])},
            "another patch",
        ),
        (toy_pair.patched(Patch.mlp(3)), {}, "needs a probe"),
        (in_memory.patched(toy_patch), {"adapter": True}, "must name its base"),
    ]
    for model, options, message in cases:
        with pytest.raises(InputError, match=message):
            isri.export(model, tmp_path / "new", tasks=[], **options)
    with pytest.raises(InputError, match="not empty"):
        isri.export(toy_pair.patched(Patch.full(3)), tmp_path, tasks=[])
