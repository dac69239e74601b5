"""Tiny random models, and plain `transformers` with ordinary hooks as the oracle."""

import copy
from contextlib import ExitStack

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

import isri
from isri.engine.scoring import activations
from isri.engine.sites import Site

LAYERS = 4
_GROUPED = {"num_key_value_heads": 2, "head_dim": 12}  # heads * head_dim != d_model
FAMILIES = {
    "llama": _GROUPED,
    "mistral": {**_GROUPED, "sliding_window": 5},
    "gemma2": {**_GROUPED, "sliding_window": 5, "attn_logit_softcapping": 0.5, "final_logit_softcapping": 1.5},
    "qwen2": {"num_key_value_heads": 2, "use_sliding_window": True, "sliding_window": 5, "max_window_layers": 2},
    "qwen3": _GROUPED,
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "gpt_neox": {},
    "nemotron": _GROUPED,
}
CHAT = (
    "<s>{% for m in messages %}[{{ m.role }}]{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)


def tokenizer(merges=()):
    """One token a byte. It prepends BOS, its chat template writes BOS too, and it pads with EOS."""
    pieces = ["<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet()), *("".join(pair) for pair in merges)]
    core = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, list(merges)))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    special = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "</s>"}
    return PreTrainedTokenizerFast(tokenizer_object=core, chat_template=CHAT, **special)


def network(family="llama", seed=0, **overrides):
    shape = {"hidden_size": 32, "num_hidden_layers": LAYERS, "num_attention_heads": 4, "intermediate_size": 48}
    tokens = {"vocab_size": 258, "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 1}
    config = AutoConfig.for_model(
        family, **shape | tokens | {"max_position_embeddings": 1024} | FAMILIES[family] | overrides
    )
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval().requires_grad_(False)
    for weight in model.parameters():
        weight += 0.15 * torch.randn_like(weight)
    return model


def nudged(model, seed=1, size=0.05):
    """A stand-in for a finetune: every weight moved a little."""
    other, generator = copy.deepcopy(model), torch.Generator().manual_seed(seed)
    for weight in other.parameters():
        weight += size * torch.randn(weight.shape, generator=generator)
    return other


class Twins:
    """A pair in isri, and separate copies of its models for the oracle."""

    def __init__(self, family="llama", **overrides):
        self.donor = network(family, **overrides)
        self.recipient = nudged(self.donor)
        self.pair = isri.Pair.load(copy.deepcopy(self.donor), copy.deepcopy(self.recipient), tokenizer=tokenizer())

    def logits(self, ids, edits=None):
        """The recipient's logits on one row. `edits` maps (layer, part) to a function of its and the donor's output."""
        ids, given, edits = torch.as_tensor(ids)[None], {}, edits or {}

        def first(output):
            return output[0] if isinstance(output, tuple) else output

        with ExitStack() as hooks:
            for key, edit in edits.items():

                def note(module, inputs, output, key=key):
                    given[key] = first(output)[0]

                def change(module, inputs, output, key=key, edit=edit):
                    edited = edit(first(output)[0], given[key])[None]
                    return (edited, *output[1:]) if isinstance(output, tuple) else edited

                hooks.enter_context(part(self.donor, *key).register_forward_hook(note))
                hooks.enter_context(part(self.recipient, *key).register_forward_hook(change))
            self.donor(ids)
            return self.recipient(ids).logits[0]


def part(model, layer, name):
    family, base = model.config.model_type, model.base_model
    block = (base.h if family == "gpt2" else base.layers)[layer]
    attention = {"gpt2": "attn", "gpt_neox": "attention"}.get(family, "self_attn")
    normed = "post_attention_layernorm" if family == "gemma2" else attention
    mlp = "post_feedforward_layernorm" if family == "gemma2" else "mlp"
    return block.get_submodule({"block": "", "heads": attention, "attention": normed, "mlp": mlp}[name])


def ids(*shape, seed=0):
    return torch.randint(2, 258, shape, generator=torch.Generator().manual_seed(seed))


def saved(model, folder, vocabulary=None):
    model.save_pretrained(folder)
    (vocabulary or tokenizer()).save_pretrained(folder)
    return str(folder)


def close(actual, expected, tolerance=2e-4):
    actual, expected = (torch.as_tensor(values).cpu().double() for values in (actual, expected))
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=0)


def transparent(embeddings):
    """A model whose blocks do nothing, so that the residual of each character is the embedding given for it."""
    model = network()
    for block in model.model.layers:
        block.self_attn.o_proj.weight.zero_()
        block.mlp.down_proj.weight.zero_()
    for character, embedding in embeddings.items():
        model.model.embed_tokens.weight[tokenizer().convert_tokens_to_ids(character)] = embedding
    return isri.Model.load(model, tokenizer=tokenizer())


def residuals(model, text, layer=LAYERS - 1):
    return activations([(model, Site(layer))], model.encode([text]))[0][0]
