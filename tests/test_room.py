"""The check, before anything loads, of whether the weights will fit, and its advice."""

import pytest
import tiny
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import save_file
from test_memory import lora_files
from transformers import AutoModelForCausalLM, LlamaConfig

import isri
from isri import InputError, Patch
from isri.engine import room
from isri.engine.pair import PairSource
from isri.engine.placement import Placement
from isri.patching import in_turn


@pytest.fixture
def eight_billion(tmp_path):
    """Two folders with Llama-3.1-8B's shape, and no weights."""
    shape = {"hidden_size": 4096, "intermediate_size": 14336, "num_key_value_heads": 8, "vocab_size": 128256}
    return [tiny.saved(LlamaConfig(**shape), tmp_path / name) for name in "ab"]


@pytest.mark.parametrize(
    ("free", "advice"),
    [
        (42, r"70\.7 GB on cpu, where 42 GB are free\. It would fit with --dtype bfloat16, or --bits 8, .*`isri scan`"),
        (18, r"It would fit with --bits 4\.$"),
        (15, r"It would fit with --dtype bfloat16 --bits 4\.$"),
        (8, r"Even at 4 bits it takes 12\.6 GB"),
    ],
)
def test_a_pair_that_cannot_fit_is_refused_with_what_would(eight_billion, monkeypatch, free, advice):
    monkeypatch.setattr(room, "free_bytes", lambda device: free * 1e9)
    assert room.parameter_counts(LlamaConfig.from_pretrained(eight_billion[0]))[0] == 8_030_261_248
    with pytest.raises(InputError, match=advice):
        isri.Pair.load(*eight_billion, dtype="float32", device="cpu")


def test_in_turn_needs_room_for_the_donors_embeddings_too(eight_billion, toy_probe, monkeypatch):
    monkeypatch.setattr(room, "free_bytes", lambda device: 7.5e9)
    source = PairSource.find(*eight_billion)
    with pytest.raises(InputError, match=r"Not enough memory: .* takes about 8\.7\d GB"):
        in_turn.loaded_as_fits(source, Placement("bfloat16", "cpu", bits=4), in_turn.Work([toy_probe])).__enter__()


def test_a_lora_pair_that_cannot_fit_is_told_what_would_fit_it(eight_billion, toy_probe, tmp_path, monkeypatch):
    monkeypatch.setattr(room, "free_bytes", lambda device: 7.5e9)
    LoraConfig(base_model_name_or_path=eight_billion[0], target_modules=["q_proj"]).save_pretrained(tmp_path / "lora")
    factors = {f"base_model.model.model.layers.0.self_attn.q_proj.lora_{n}.weight": torch.ones(2, 2) for n in "AB"}
    save_file(factors, tmp_path / "lora/adapter_model.safetensors")
    source = PairSource.find(eight_billion[0], tmp_path / "lora")
    with pytest.raises(InputError, match=r"It would fit with --bits 4\.$"):
        in_turn.loaded_as_fits(source, Placement("bfloat16", "cpu"), in_turn.Work([toy_probe])).__enter__()


def test_reading_a_partial_donor_whole_for_its_fingerprint_needs_room(llama, tmp_path, monkeypatch):
    names = tiny.saved(llama.donor, tmp_path / "a"), tiny.saved(llama.recipient, tmp_path / "b")
    pair = isri.Pair.load(*names, dtype="float32", patch=Patch.full(0))
    monkeypatch.setattr(room, "free_bytes", lambda device: 1000)
    with pytest.raises(InputError, match=r"Not enough memory: reading all of .* for its fingerprint"):
        _ = pair.pretrained.weights.fingerprint


@pytest.mark.parametrize("dora", [False, True])
@pytest.mark.parametrize("targets", ["all-linear", ["q_proj"], ["q_proj", "lm_head"]])
def test_the_copies_that_an_adapter_takes_are_counted(tmp_path, targets, dora):
    base = tiny.saved(tiny.network(), tmp_path / "base")
    config = LoraConfig(r=2, target_modules=targets, use_dora=dora)
    get_peft_model(AutoModelForCausalLM.from_pretrained(base), config).save_pretrained(tmp_path / "adapter")
    source, placement = PairSource.find(base, tmp_path / "adapter"), Placement("float32")
    pair = source.load(placement)
    held = {w.data_ptr(): w.nbytes for m in (pair.pretrained, pair.finetuned) for w in m.weights.plain.parameters()}
    assert room.size(source.loads(placement)) == sum(held.values())


def test_an_adapter_that_was_cut_short_is_named_by_the_memory_check(tmp_path):
    base, adapter = lora_files(tmp_path)
    (tmp_path / "adapter/adapter_model.safetensors").write_bytes(b"cut short")
    with pytest.raises(InputError, match=r"Cannot load .*adapter"):
        isri.Pair.load(base, adapter)
