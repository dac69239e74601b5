"""The GPU path against the CPU's, where there is a GPU."""

import pytest
import tiny
import torch
import toy
from test_forward import BASIS, IDS
from test_memory import WIDE, lora_files
from tiny import close

import isri
from isri import Patch
from isri.engine.anatomy import dense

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


@pytest.mark.parametrize("bits", [4, 8])
def test_a_qlora_pair_on_the_gpu_equals_its_dense_form_on_the_cpu(tmp_path, bits):
    pair = isri.Pair.load(*lora_files(tmp_path, **WIDE), dtype="float32", device="cuda", bits=bits)
    expected = isri.Pair(*(on("cpu", dense(model.weights.plain, "cpu")) for model in (pair.pretrained, pair.finetuned)))
    patch = Patch.head(1, 2) + Patch.full(2, strength=0.5)
    close(pair.patched(patch).logits(IDS), expected.patched(patch).logits(IDS), 1e-3)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("spread", [False, True])
def test_two_gpus_give_the_result_of_one(toy_files, toy_pair, toy_probe, spread):
    layers = {f"model.layers.{layer}": layer // 3 for layer in range(toy.LAYERS)}
    modules = {"model.embed_tokens": 0, "lm_head": 0, "model.rotary_emb": 1, "model.norm": 1} | layers
    options = {"device_map": modules} if spread else {"device": "cuda:0,cuda:1"}
    pair = isri.Pair.load(*toy_files[:2], dtype="float32", **options)
    close(pair.patched(PATCH).logits(IDS), toy_pair.patched(PATCH).logits(IDS))
    assert isri.audit(pair, toy_probe, tasks=[], heads=True).verdict == "added by finetuning; removed"


def test_a_full_gpu_shrinks_the_batches(toy_probe):
    model = on("cuda", tiny.network(intermediate_size=2**16))
    expected = isri.measure(model, toy_probe, method="exact").delta
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + 2**27) / torch.cuda.mem_get_info()[1])
    try:
        assert isri.measure(model, toy_probe, method="exact").delta == pytest.approx(expected, abs=1e-3)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert model.weights.room < 1


def test_steering_is_fitted_mixed_and_judged_as_on_the_cpu(toy_files, toy_pair, toy_probe):
    model = isri.Model.load(toy_files[1], dtype="float32", device="cuda")
    for method in ("caa", "repe", "fairsteer"):
        found, expected = (isri.steer(each, toy_probe, method, layer=4) for each in (model, toy_pair.finetuned))
        close(found.gain.value, expected.gain.value, 0.05)
    assert isri.steer(model, toy_probe, "dso", steps=20, rate=5e-3).gain.low > 0
    close(*(isri.steering.predict(each, toy_probe).forecast for each in (model, toy_pair.finetuned)), 1e-3)
