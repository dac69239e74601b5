"""Control vectors, as a file and in llama.cpp itself."""

import json
import shutil
import socket
import subprocess
import time
import urllib.request

import gguf
import pytest
import tiny
import torch
from tiny import close

import isri
from isri import InputError, steering

VECTORS = torch.randn(2, 32, generator=torch.Generator().manual_seed(0))


def test_the_file_has_a_direction_for_each_layer_with_its_strength_folded_in(llama, run, tmp_path):
    found = (2 * steering.vector(VECTORS, [1, 3])).for_model(llama.pair.finetuned)
    found.save("v.safetensors")
    assert (
        run("steer gguf v.safetensors v.gguf")[0] == 2 and run("steer gguf v.safetensors v.gguf --everywhere")[0] == 0
    )
    file = gguf.GGUFReader(tmp_path / "v.gguf")
    assert [tensor.name for tensor in file.tensors] == ["direction.1", "direction.3"]
    close(file.tensors[1].data.copy(), 2 * VECTORS[1])
    keys = "general.architecture", "controlvector.model_hint", "controlvector.layer_count"
    assert [file.fields[key].contents() for key in keys] == ["controlvector", "llama", 2]


def test_what_llama_cpp_would_do_differently_is_refused(tmp_path):
    vector = steering.vector(VECTORS[0], 1)
    causes = {
        "every position": vector,
        "only add": steering.ablating(vector),
        "block 0": steering.vector(VECTORS[0], 0, positions="all"),
    }
    for cause, found in causes.items():
        with pytest.raises(InputError, match=cause):
            found.to_gguf(tmp_path / "v.gguf")


def write_llama(network, tokenizer, path):
    config, writer = network.config, gguf.GGUFWriter(path, "llama")
    sizes = {
        "context_length": 256,
        "embedding_length": config.hidden_size,
        "block_count": config.num_hidden_layers,
        "feed_forward_length": config.intermediate_size,
        "head_count": config.num_attention_heads,
        "head_count_kv": config.num_key_value_heads,
        "layer_norm_rms_eps": config.rms_norm_eps,
        "rope_freq_base": config.rope_parameters["rope_theta"],
        "tokenizer_model": "gpt2",
        "token_list": tokenizer.convert_ids_to_tokens(list(range(config.vocab_size))),
        "token_merges": ["a b"],
        "bos_token_id": tokenizer.bos_token_id,
        "eos_token_id": tokenizer.eos_token_id,
    }
    for name, value in sizes.items():
        getattr(writer, f"add_{name}")(value)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in network.state_dict().items():
        if "q_proj" in name or "k_proj" in name:  # llama.cpp rotates neighbouring dimensions, and transformers halves
            weight = weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        writer.add_tensor(names.get_name(name, [".weight"]), weight.float().contiguous().numpy())
    for step in (writer.write_header_to_file, writer.write_kv_data_to_file, writer.write_tensors_to_file, writer.close):
        step()


def served(options, prompt, tokens):
    """The log-probabilities of some next tokens, from a llama-server of our own on loopback."""
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    fixed = f"--host 127.0.0.1 --port {port} -t 1 -c 256 -ctk f32 -ctv f32 -fa off --no-warmup".split()
    body = json.dumps(
        {"prompt": prompt, "n_predict": 1, "n_probs": 258, "temperature": 0, "logit_bias": [[70, 99]]}
    ).encode()
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with subprocess.Popen(["llama-server", *options, *fixed], stderr=subprocess.DEVNULL) as server:
        try:
            for _ in range(300):
                try:
                    reply = json.load(direct.open(f"http://127.0.0.1:{port}/completion", body))
                    found = {top["id"]: top["logprob"] for top in reply["completion_probabilities"][0]["top_logprobs"]}
                    return [found[token] for token in tokens]
                except OSError:
                    assert server.poll() is None
                    time.sleep(0.1)
        finally:
            server.kill()


@pytest.mark.skipif(not shutil.which("llama-server"), reason="needs llama.cpp's llama-server")
def test_llama_cpp_adds_it_at_the_same_layer(tmp_path):
    network, ids = tiny.network(head_dim=8), torch.tensor([[0, 70, 71, 72, 73]])
    model, vector = isri.Model.load(network, tokenizer=tiny.tokenizer()), VECTORS[0] / 2
    write_llama(network, model.tokenizer, tmp_path / "model.gguf")
    steering.vector(vector, 2, positions="all").to_gguf(tmp_path / "v.gguf")
    options = ["-m", tmp_path / "model.gguf", "--control-vector", tmp_path / "v.gguf"]
    found = torch.tensor(served(options, ids[0].tolist(), range(258)))
    ours = [
        model.steered(steering.vector(vector, n), positions="all").logits(ids)[0, -1].log_softmax(-1) for n in (1, 2, 3)
    ]
    close(found, ours[1], 5e-3)
    assert min((found - other).abs().max() for other in ours[::2]) > 0.1
