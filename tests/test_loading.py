import copy
import json

import pytest
import tiny
import torch
from huggingface_hub.errors import GatedRepoError
from huggingface_hub.utils import httpx
from peft import LoraConfig, get_peft_model
from test_forward import IDS
from tiny import close
from transformers import AutoModelForCausalLM

import isri
from isri import InputError, Patch


def adapted(base, targets=("q_proj", "down_proj")):
    torch.manual_seed(0)
    config = LoraConfig(r=2, target_modules=list(targets), init_lora_weights=False)
    return get_peft_model(AutoModelForCausalLM.from_pretrained(base), config).eval()


@pytest.fixture
def base(tmp_path):
    return tiny.saved(tiny.network(tie_word_embeddings=True), tmp_path / "base")


@pytest.fixture
def no_weights(monkeypatch):
    monkeypatch.setattr(AutoModelForCausalLM, "from_pretrained", lambda *a, **k: pytest.fail("weights were loaded"))


@pytest.mark.filterwarnings("ignore:.*(tie|embedding)")
@pytest.mark.parametrize("targets", [("q_proj", "down_proj"), ("lm_head",)])
def test_an_adapter_loads_from_a_folder_or_memory_and_leaves_its_base_alone(base, tmp_path, targets):
    wrapped = adapted(base, targets)
    wrapped.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    expected, plain = wrapped(IDS).logits.detach(), AutoModelForCausalLM.from_pretrained(base)(IDS).logits.detach()
    assert (expected - plain).abs().max() > 0.01
    for finetuned in (tmp_path / "adapter", wrapped):
        pair = isri.Pair.load(base, finetuned, tokenizer=tiny.tokenizer(), dtype="float32")
        close(pair.finetuned.logits(IDS), expected)
        close(pair.pretrained.logits(IDS), plain)
    close(wrapped(IDS).logits.detach(), expected, 0)


def test_the_callers_model_stays_usable_trainable_and_savable(tmp_path):
    network = tiny.network().requires_grad_(True).train()
    before = copy.deepcopy(network.state_dict())
    model = isri.Model.load(network, tokenizer=tiny.tokenizer(), dtype="bfloat16")
    model.generate(["Hi"], 2)
    model.lens()
    assert network.training and all(weight.requires_grad for weight in network.parameters())
    reloaded = AutoModelForCausalLM.from_pretrained(tiny.saved(network, tmp_path))
    torch.testing.assert_close(reloaded.state_dict(), before, atol=0, rtol=0)


def test_weights_that_the_caller_changes_are_not_served_stale():
    network = tiny.network()
    model = isri.Model.load(network, tokenizer=tiny.tokenizer())
    model.logits(IDS)
    identity = model.identity
    network.model.layers[0].mlp.up_proj.weight.mul_(2)
    close(model.logits(IDS), network(IDS).logits)
    assert model.identity != identity


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"hidden_size": 48}, "width: 32 in .* 48 in"),
        ({"num_hidden_layers": 3}, "depth: 4 in .* 3 in"),
        ({"family": "gpt2"}, "architecture: llama in .* gpt2 in"),
    ],
)
def test_a_mismatched_pair_is_refused_before_weights_load(base, tmp_path, no_weights, change, message):
    with pytest.raises(InputError, match=message):
        isri.Pair.load(base, tiny.saved(tiny.network(**change), tmp_path / "other"))


def test_another_token_to_id_map_is_refused(tmp_path, no_weights):
    folders = [tiny.saved(tiny.network(vocab_size=259), tmp_path / b, tiny.tokenizer([("a", b)])) for b in "bc"]
    with pytest.raises(InputError, match="token 258 is 'ab' in the pretrained model and 'ac' in the finetuned"):
        isri.Pair.load(*folders)


def test_added_and_renamed_special_tokens_work(base, tmp_path):
    tokenizer, network = tiny.tokenizer(), tiny.nudged(tiny.network(tie_word_embeddings=True))
    tokenizer.add_special_tokens({"additional_special_tokens": ["<tool>"]})
    network.resize_token_embeddings(259)
    folder = tmp_path / "finetuned"
    tiny.saved(network, folder, tokenizer)
    for file in folder.glob("tokenizer*.json"):
        file.write_text(file.read_text().replace("</s>", "<end>"))
    pair = isri.Pair.load(base, folder, dtype="float32")
    ids = torch.tensor(pair.finetuned.encode(["a<tool>b<end>"]))
    assert ids[0, [2, 4]].tolist() == [258, 1]
    # The donor reads the token that it lacks with the finetuned model's embedding.
    donor = AutoModelForCausalLM.from_pretrained(base).requires_grad_(False)
    table = torch.cat([donor.model.embed_tokens.weight, network.model.embed_tokens.weight[258:]])
    close(pair.pretrained.logits(ids)[..., :258], donor(inputs_embeds=table[ids]).logits)
    assert pair.patched(Patch.full(1)).logits(ids).isfinite().all()


def test_what_is_not_a_model_gets_one_clear_message(base, tmp_path):
    with pytest.raises(InputError, match=r"holds no config\.json"):
        isri.Model.load(tmp_path)
    with pytest.raises(InputError, match="is no folder"):
        isri.Model.load(tmp_path / "absent")
    with pytest.raises(InputError, match="needs tokenizer="):
        isri.Model.load(tiny.network())
    with pytest.raises(InputError, match="Unknown dtype 'int4'"):
        isri.Model.load(base, dtype="int4")
    with pytest.raises(InputError, match="Device 'abacus' is not available"):
        isri.Model.load(base, device="abacus")
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "mamba"}))
    with pytest.raises(InputError, match="'mamba' model; isri runs llama"):
        isri.Model.load(tmp_path)


def test_pickled_or_incomplete_weights_are_refused(base, tmp_path):
    network = tiny.network()
    network.save_pretrained(base, state_dict={k: v for k, v in network.state_dict().items() if "2.mlp.up" not in k})
    with pytest.raises(InputError, match=r"lacks weights, among them model\.layers\.2\.mlp\.up_proj"):
        isri.Model.load(base)
    (tmp_path / "base" / "model.safetensors").unlink()
    torch.save(network.state_dict(), tmp_path / "base" / "pytorch_model.bin")
    with pytest.raises(InputError, match="safetensors"):
        isri.Model.load(base)


@pytest.mark.filterwarnings("ignore:.*(tie|embedding)")
@pytest.mark.parametrize("rows", [258, 259])
def test_an_adapter_with_its_own_embeddings_never_overwrites_the_pretrained_ones(base, tmp_path, rows):
    wrapped = adapted(base).requires_grad_(False)
    wrapped.resize_token_embeddings(rows)
    wrapped.get_input_embeddings().weight.add_(0.1)
    wrapped.save_pretrained(tmp_path / "adapter", save_embedding_layers=True)
    wrapped.config.save_pretrained(tmp_path / "adapter")
    pair = isri.Pair.load(base, tmp_path / "adapter", dtype="float32")
    close(pair.finetuned.logits(IDS), wrapped(IDS).logits.detach())
    close(pair.pretrained.logits(IDS)[..., :258], AutoModelForCausalLM.from_pretrained(base)(IDS).logits.detach())


def test_a_gated_model_is_not_reported_as_missing(monkeypatch):
    response = httpx.Response(401, request=httpx.Request("HEAD", "http://127.0.0.1/config.json"))

    def gated(*_, **__):
        raise GatedRepoError("Access is restricted.", response=response)

    monkeypatch.setattr("transformers.utils.hub.hf_hub_download", gated)
    with pytest.raises(InputError, match=r"'maker/closed' is gated: .*hf auth login"):
        isri.Model.load("maker/closed")
