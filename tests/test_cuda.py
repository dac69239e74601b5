"""The GPU path against the CPU's, where there is a GPU."""

import pytest
import tiny
import torch
import toy
from test_forward import BASIS, IDS
from tiny import close

import isri
from isri import Patch

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
PATCH = Patch.subspace(0, BASIS) + Patch.head(1, 2, positions="answer") + Patch.full(2, strength=0.5)


def on(device, network, dtype="float32"):
    return isri.Model.load(network, tokenizer=tiny.tokenizer(), device=device, dtype=dtype)


@pytest.mark.parametrize("devices", [("cuda", "cuda"), ("cpu", "cuda"), ("cuda", "cpu")])
def test_scoring_and_generation_equal_the_cpus_wherever_each_model_sits(family, toy_probe, devices):
    pair = isri.Pair(on(devices[0], family.donor), on(devices[1], family.recipient))
    found, expected, prompts = pair.patched(PATCH), family.pair.patched(PATCH), ["One", "One and two" * 20]
    close(found.logits(IDS), expected.logits(IDS))
    close(pair.restored([1]).logits(IDS), family.pair.restored([1]).logits(IDS))
    close(found.lens()(IDS.to(devices[1])), expected.logits(IDS))
    for temperature in (0, 1):
        assert found.generate(prompts, 8, temperature=temperature) == expected.generate(
            prompts, 8, temperature=temperature
        )
    close(*(isri.scan(each, toy_probe, method="exact").sweep["delta"] for each in (pair, family.pair)))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_audit_plant_and_export(toy_files, toy_probe, benchmark_data, tmp_path, dtype):
    pair = isri.Pair.load(*toy_files[:2], dtype=dtype, device="cuda")
    audit = isri.audit(pair, toy_probe, data=benchmark_data, heads=True, items=8)
    assert audit.verdict == "added by finetuning; removed" and audit.scan.critical_layers == [3, 4, 5]
    exported = isri.export(pair.patched(audit.patches["subspace"]), tmp_path / "model", tasks=[])
    assert exported.assessments[-1].verdict == "removed"
    planted = isri.Model.load(isri.plant(pair.pretrained, tmp_path / "adapter", steps=2), dtype="float32")
    assert (planted.logits(IDS) - on("cuda", toy.pretrained()).logits(IDS)).abs().max() > 1e-3
