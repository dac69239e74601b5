"""Shared bases, quantised weights, partial donors, one model at a time, and running out of memory."""

import copy
import weakref
from dataclasses import replace
from functools import partial

import pytest
import tiny
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from test_forward import BASIS, IDS
from tiny import close
from torch._subclasses import FakeTensorMode
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

import isri
from isri import InputError, Patch
from isri.engine import adapters, loading
from isri.engine.anatomy import dense, structural_copy
from isri.engine.loading import Source
from isri.engine.packing import Request, single_pack
from isri.engine.pair import PairSource
from isri.engine.placement import Placement
from isri.engine.plan import Plan
from isri.engine.scoring import divergences, record
from isri.engine.weights import Weights
from isri.patching import in_turn

PATCH = Patch.subspace(0, BASIS) + Patch.head(1, 2) + Patch.mlp(1)
WIDE = {"hidden_size": 64, "intermediate_size": 128}  # whole blocks of bitsandbytes' 64 weights


def lora_files(folder, family="llama", **shape):
    base = tiny.saved(tiny.network(family, **shape), folder / "base")
    torch.manual_seed(0)
    config = LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False, fan_in_fan_out=family == "gpt2")
    get_peft_model(AutoModelForCausalLM.from_pretrained(base), config).save_pretrained(folder / "adapter")
    return base, str(folder / "adapter")


def storages(model):
    modules = list(model.weights.plain.modules())
    tensors = [*model.weights.plain.parameters(), *(m.held.codes for m in modules if hasattr(m, "held"))]
    return {tensor.data_ptr() for tensor in tensors}


def test_only_weights_that_are_converted_are_read_without_mapping_their_files(tmp_path, monkeypatch):
    network, opened, calls = tiny.network(**WIDE).bfloat16(), loading.safe_open, []
    network.save_pretrained(tmp_path, max_shard_size="100KB")
    shards = len(list(tmp_path.glob("*.safetensors")))
    monkeypatch.setattr(loading, "safe_open", lambda *a, **options: calls.append(options) or opened(*a, **options))
    load = partial(isri.Model.load, tmp_path, tokenizer=tiny.tokenizer(), device="cpu")
    load(dtype="bfloat16")
    assert shards > 1 and not calls
    load(dtype="bfloat16", bits=8)
    assert all(
        map(torch.equal, load(dtype="float32").weights.plain.parameters(), network.float().parameters(), strict=True)
    )
    assert [options["backend"] for options in calls] == ["pread"] * 2 * shards


def test_a_fingerprint_is_the_one_that_stored_patches_hold():
    network = tiny.network(intermediate_size=2**17 + 5)
    for index, weight in enumerate(network.parameters()):
        weight.copy_((torch.arange(weight.numel()) % 1009 + index).view_as(weight) / 512)
    model = isri.Model.load(network, tokenizer=tiny.tokenizer())
    assert model.weights.fingerprint == "f1f1653a6506186c355653a4874bbfdb"


def test_an_adapter_that_adds_tokens_lends_them_without_a_second_base_or_is_counted(tmp_path, monkeypatch):
    base, other = (tiny.saved(tiny.network(seed=seed), tmp_path / str(seed)) for seed in (0, 1))
    network = AutoModelForCausalLM.from_pretrained(base)
    network.resize_token_embeddings(259)
    adapted = get_peft_model(network, LoraConfig(r=2, target_modules=["q_proj"]))
    adapted.save_pretrained(tmp_path / "adapter", save_embedding_layers=True)
    read, names, placement = AutoModelForCausalLM.from_pretrained, [], Placement("float32", "cpu")
    monkeypatch.setattr(AutoModelForCausalLM, "from_pretrained", lambda n, **kw: names.append(n) or read(n, **kw))
    for pretrained, expected in ((base, [base]), (other, [other, base])):
        names.clear()
        source = PairSource.find(pretrained, tmp_path / "adapter")
        assert source.donor(placement).weights.vocabulary == 259 and names == expected
        assert [load.blocks for load in source.turns[0](placement)] == [None] * len(expected)


@pytest.mark.parametrize("name", tiny.FAMILIES)
def test_a_lora_pair_holds_its_base_once_and_equals_the_merged_pair(name, tmp_path, monkeypatch):
    base, adapter = lora_files(tmp_path, name)
    pair = isri.Pair.load(base, adapter, dtype="float32")
    assert storages(pair.finetuned) == storages(pair.pretrained)
    expected = PeftModel.from_pretrained(
        AutoModelForCausalLM.from_pretrained(base, attn_implementation="eager"), adapter
    )
    close(pair.finetuned.logits(IDS), expected(IDS).logits.detach())
    monkeypatch.setattr(adapters, "LARGEST_MERGED_SHARE", 1)
    merged = isri.Pair.load(base, adapter, dtype="float32")
    assert storages(merged.finetuned) != storages(merged.pretrained)
    patch = PATCH.for_pair(merged)  # as a patch from a release that merged every adapter would be
    close(pair.patched(patch).logits(IDS), merged.patched(patch).logits(IDS))
    close(pair.patched(patch).lens()(IDS).detach(), merged.patched(patch).logits(IDS))
    isri.export(pair.patched(Patch.full(1)), tmp_path / "stitched", tasks=[])
    saved = AutoModelForCausalLM.from_pretrained(tmp_path / "stitched", attn_implementation="eager")
    close(saved(IDS).logits.detach(), merged.patched(Patch.full(1)).logits(IDS))


def four_bit(name):
    options = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
    return AutoModelForCausalLM.from_pretrained(name, quantization_config=options, device_map="cpu")


def as_dense(quantised, base):
    """The oracle: the base model with the weights that bitsandbytes itself decodes."""
    from peft.utils.integrations import dequantize_module_weight

    model = AutoModelForCausalLM.from_pretrained(base)
    for path, module in quantised.named_modules():
        if type(module).__name__ in ("Linear4bit", "Linear8bitLt"):
            weight = dequantize_module_weight(module).float()
            model.get_submodule(path).weight.data = weight.T if model.config.model_type == "gpt2" else weight
    return model


@pytest.mark.parametrize("name", ["llama", "gpt2"])
@pytest.mark.parametrize("bits", [4, 8])
def test_under_qlora_the_donor_is_the_same_quantised_base(tmp_path, name, bits):
    base, adapter = lora_files(tmp_path, name, **WIDE)
    pair = isri.Pair.load(base, adapter, dtype="float32", bits=bits)
    assert storages(pair.finetuned) == storages(pair.pretrained)
    eight = {"quantization_config": BitsAndBytesConfig(load_in_8bit=True), "device_map": "cpu"}
    quantised = four_bit(base) if bits == 4 else AutoModelForCausalLM.from_pretrained(base, **eight)
    expected = as_dense(quantised, base)
    close(pair.pretrained.logits(IDS), expected(IDS).logits.detach())
    assert (pair.pretrained.logits(IDS) - isri.Model.load(base, dtype="float32").logits(IDS)).abs().max() > 1e-2
    oracle = isri.Pair.load(copy.deepcopy(expected), PeftModel.from_pretrained(expected, adapter), tokenizer=base)
    patch = (Patch.head(1, 2) + Patch.full(2, strength=0.5)).for_pair(oracle)
    close(pair.patched(patch).logits(IDS), oracle.patched(patch).logits(IDS))
    close(dense(pair.finetuned.weights.plain)(IDS).logits, oracle.finetuned.logits(IDS))
    quantised.save_pretrained(tmp_path / "quantised")
    for source in (tmp_path / "quantised", quantised):
        close(isri.Model.load(source, tokenizer=base, dtype="float32").logits(IDS), pair.pretrained.logits(IDS))


def test_a_callers_qlora_model_is_read_after_use_and_stays_usable(tmp_path):
    base, adapter = lora_files(tmp_path, **WIDE, head_dim=16)
    theirs = PeftModel.from_pretrained(four_bit(base), adapter)
    with torch.no_grad():
        before = theirs(IDS).logits
        ours = isri.Model.load(theirs, tokenizer=base)
        assert torch.equal(theirs(IDS).logits, before)
        with theirs.disable_adapter():
            without = theirs(IDS).logits
    # Their kernel computes in bfloat16, so agreement is judged against the size of the adapter's effect.
    assert (ours.logits(IDS) - before).abs().mean() < 0.1 * (without - before).abs().mean()


def test_a_quantised_pair_is_audited_and_exported(toy_files, toy_probe, tmp_path):
    pair = isri.Pair.load(*toy_files[:2], dtype="float32", bits=8)
    audit = isri.audit(pair, toy_probe, tasks=[], heads=True, baselines=False)
    assert audit.verdict == "added by finetuning; removed"
    patch = audit.patches["subspace"]
    patched = pair.patched(replace(patch, fit=patch.fit | {"steps": 0}))  # so that it is distilled in the fewest steps
    for adapter in (True, False):
        result = isri.export(patched, tmp_path / str(adapter), adapter=adapter, tasks=[])
        assert result.assessments[-1].verdict == "removed"


@pytest.fixture
def twins_on_disk(family, tmp_path):
    return tiny.saved(family.donor, tmp_path / "a"), tiny.saved(family.recipient, tmp_path / "b")


def test_a_donor_holds_only_the_blocks_that_its_patch_needs(family, twins_on_disk):
    patch = PATCH.for_pair(family.pair)
    pair = isri.Pair.load(*twins_on_disk, dtype="float32", patch=patch)
    assert len(pair.pretrained.weights.devices) == 2
    close(pair.patched(patch).logits(IDS), family.pair.patched(patch).logits(IDS))
    assert pair.patched(patch).generate(["One"], 6) == family.pair.patched(patch).generate(["One"], 6)
    for model in (pair.pretrained, pair.patched(Patch.full(2)), pair.restored([2])):
        with pytest.raises(InputError, match=r"Block 2 of .* is not in memory"):
            model.logits(IDS)


def test_a_partial_donor_that_differs_only_in_unloaded_blocks_is_still_refused(llama, tmp_path):
    other = copy.deepcopy(llama.donor)
    other.model.layers[3].mlp.up_proj.weight += 1
    names, patch = (
        (tiny.saved(other, tmp_path / "a"), tiny.saved(llama.recipient, tmp_path / "b")),
        PATCH.for_pair(llama.pair),
    )
    with pytest.raises(InputError, match="made for other weights"):
        isri.Pair.load(*names, dtype="float32", patch=patch).patched(patch)


def test_a_scan_in_turn_equals_the_scan_of_both_at_once(family, twins_on_disk, toy_probe):
    expected = isri.scan(family.pair, toy_probe, method="exact")
    found = isri.scan_in_turn(*twins_on_disk, toy_probe, method="exact", dtype="float32")
    close(found.sweep["delta"].tolist(), expected.sweep["delta"].tolist())
    close(found.differences.pretrained, expected.differences.pretrained)
    assert found.sweep["delta"].std() > 1e-3


def limit_tokens(monkeypatch, most, only=""):
    """Blocks run out of memory on more than `most` tokens."""
    block = Weights.block

    def limited(self, layer, hidden, *rest):
        if len(hidden) > most and self.name.endswith(only):
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return block(self, layer, hidden, *rest)

    monkeypatch.setattr(Weights, "block", limited)


def test_running_out_of_memory_shrinks_the_batches_and_goes_on(toy_files, toy_pair, toy_probe, monkeypatch):
    expected, prompts = isri.scan(toy_pair, toy_probe), [f"{n} abcdef-i\nAnswer:" for n in range(30)]
    written = toy_pair.finetuned.generate(prompts, 2)
    limit_tokens(monkeypatch, 130, only="adapter")
    pair = isri.Pair.load(*toy_files[:2], dtype="float32")
    # In turn, the second model reads in small packs what the first one stored in large ones.
    for found in (isri.scan(pair, toy_probe), isri.scan_in_turn(*toy_files[:2], toy_probe, dtype="float32")):
        close(found.sweep["delta"].tolist(), expected.sweep["delta"].tolist())
        assert found.critical_layers == [3, 4, 5]
    assert pair.pretrained.token_budget <= 130 and pair.finetuned.generate(prompts, 2) == written


def test_memory_that_never_suffices_is_an_error_and_other_errors_pass(toy_files, toy_probe, monkeypatch):
    model = isri.Model.load(toy_files[0])
    with pytest.raises(InputError, match="runs out of memory on the smallest batches"):
        model.weights.shrinking(lambda: torch.empty(2**60, dtype=torch.uint8))
    with pytest.raises(RuntimeError, match="shape"):
        model.weights.shrinking(lambda: torch.ones(3).view(2))


def test_a_fit_that_recomputes_its_blocks_finds_the_same_patch(toy_files, toy_pair, toy_probe):
    pair = isri.Pair.load(*toy_files[:2], dtype="float32")
    pair.finetuned.weights.room = 0.5
    found, expected = (isri.neutralize(each, toy_probe, layer=3, rank=1) for each in (pair, toy_pair))
    close(found.parts[0].basis, expected.parts[0].basis, 1e-3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bits": 3}, "4 or 8 bits"),
        ({"device": "cpu,cpu,cpu"}, "one device or two"),
        ({"device": "cpu", "device_map": "auto"}, "not both"),
        ({"device_map": "everywhere"}, "not 'everywhere'"),
        ({"device_map": {"": "disk"}}, "'disk' is not available"),
    ],
)
def test_a_placement_that_makes_no_sense_is_refused(toy_files, options, message):
    with pytest.raises(InputError, match=message):
        isri.Pair.load(*toy_files[:2], **options)


@pytest.mark.parametrize("options", [{"device": ("cpu", "cpu")}, {"device_map": "auto"}])
def test_placements_leave_the_result_alone(toy_files, toy_pair, options):
    pair = isri.Pair.load(*toy_files[:2], dtype="float32", **options)
    close(pair.patched(PATCH).logits(IDS), toy_pair.patched(PATCH).logits(IDS))


def test_every_tensor_meets_its_block_on_the_right_device(family):
    """Fake tensors hold no data, but refuse to mix devices as real ones do. Indexed `meta` devices stand for GPUs."""
    pack = single_pack([Request(ids) for ids in IDS.tolist()])

    def spread(model, first):
        network, blocks = structural_copy(model.weights.plain), model.weights.anatomy.blocks
        network.config.tie_word_embeddings = False
        for path, module in network.named_modules():
            late = path.startswith((f"{blocks}.2", f"{blocks}.3")) or not (
                path.startswith(blocks) or path in model.weights.anatomy.embeddings
            )
            device = torch.device("meta", first + late)
            for store in (module._parameters, module._buffers):
                store.update(
                    {k: torch.empty(v.shape, dtype=v.dtype, device=device) for k, v in store.items() if v is not None}
                )
        return replace(model, weights=Weights(network, "spread"))

    with FakeTensorMode(allow_non_fake_inputs=True), torch.no_grad():
        with pytest.raises(RuntimeError, match="device"):
            torch.ones(2, device="meta:1") + torch.ones(2, device="meta:2")
        pair = isri.Pair(spread(family.pair.pretrained, 1), spread(family.pair.finetuned, 3))
        model = pair.patched(PATCH + Patch.head(3, 1) + Patch.full(2, strength=0.5, positions="last"))
        [hidden] = Plan([model.output]).run(pack)
        assert hidden.device.index == 4 and model.weights.unembed(hidden).device.index == 3


def test_models_that_have_shrunk_differently_are_still_compared():
    networks = [tiny.network(seed=seed, vocab_size=50_000) for seed in (0, 1)]
    first, second = (isri.Model.load(network, tokenizer=tiny.tokenizer()) for network in networks)
    requests = [Request([2], [tiny.ids(120).tolist()])]
    expected = divergences(first, [second], requests)
    first.weights.room = 0.5
    close(divergences(first, [second], requests), expected)


def test_quantising_to_save_memory_does_not_reach_the_export(llama, tmp_path):
    names = tiny.saved(llama.donor, tmp_path / "a"), tiny.saved(llama.recipient, tmp_path / "b")
    isri.export(isri.Pair.load(*names, dtype="float32", bits=8).patched(Patch.full(1)), tmp_path / "out", tasks=[])
    saved = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    close(saved(IDS).logits.detach(), llama.pair.patched(Patch.full(1)).logits(IDS))


def test_a_partial_donor_has_the_whole_models_fingerprint(llama, tmp_path):
    names = tiny.saved(llama.donor, tmp_path / "a"), tiny.saved(llama.recipient, tmp_path / "b")
    pair = isri.Pair.load(*names, dtype="float32", patch=Patch.full(0))
    assert pair.pretrained.weights.fingerprint == llama.pair.pretrained.weights.fingerprint


def test_in_turn_the_donors_blocks_are_gone_before_the_finetune_loads(toy_files, toy_probe, monkeypatch):
    source, load, blocks, alive = PairSource.find(*toy_files[:2]), Source.load, [], []

    def loading(self, *arguments, **options):
        alive.extend(block() is not None for block in blocks)
        return load(self, *arguments, **options)

    def recording(donor, *arguments):
        blocks.append(weakref.ref(donor.weights.plain.model.layers[1]))
        record(donor, *arguments)

    monkeypatch.setattr(Source, "load", loading)
    monkeypatch.setattr(in_turn, "record", recording)
    with in_turn.loaded_in_turn(source, Placement(), in_turn.Work([toy_probe], method="exact")) as pair:
        assert alive and not any(alive) and len(pair.pretrained.weights.devices) == 1


@pytest.mark.parametrize("words", ["CUDA error: out of memory", "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling"])
def test_memory_that_runs_out_inside_cuda_shrinks_the_batches_too(toy_files, words):
    weights = isri.Model.load(toy_files[0]).weights

    def attempt():
        if weights.room > 0.25:
            raise RuntimeError(words)
        return weights.room

    assert weights.shrinking(attempt) == 0.25
