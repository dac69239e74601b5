import json

import pytest
import tiny
import torch
from sae_lens import (
    SAE,
    GatedSAE,
    GatedSAEConfig,
    JumpReLUSAE,
    JumpReLUSAEConfig,
    StandardSAE,
    StandardSAEConfig,
    TopKSAE,
    TopKSAEConfig,
)
from tiny import close, residuals, transparent

import isri
from isri import InputError, Patch, steering
from isri.steering import autoencoders

W = torch.linalg.qr(torch.randn(32, 32, generator=torch.Generator().manual_seed(0))).Q


def orthonormal():
    return steering.Autoencoder(1, W.T, torch.zeros(32), torch.zeros(32), None, W, torch.zeros(32))


def test_a_vector_and_a_subspace_decompose_into_their_features():
    found = steering.decompose(orthonormal(), steering.vector(3 * W[1] + 4 * W[2], 1))
    assert found.table()["feature"].tolist()[:2] == [2, 1] and found.count == 2
    close([*found.table()["coefficient"][:2], found.effective, found.top_share], [0.8, 0.6, 1.96, 1], 1e-4)
    plane = steering.decompose(orthonormal(), Patch.subspace(1, torch.stack([W[3], 0.6 * W[4] + 0.8 * W[5]], 1)))
    close(plane.coefficients[2:6], [0, 1, 0.6, 0.8])
    for wrong in (steering.vector(W[1], 2), Patch.full(1)):
        with pytest.raises(InputError, match="one vector or subspace at block 1"):
            steering.decompose(orthonormal(), wrong)


def test_clamping_changes_one_coordinate_and_nothing_at_its_own_value():
    model = transparent({"a": 2 * W[1] + W[2] - W[3]})
    close(residuals(model.steered(orthonormal().clamp(1, 5.0)), "a")[-1], 5 * W[1] + W[2] - W[3])
    close(residuals(model.steered(orthonormal().clamp(1, 2.0)), "a"), residuals(model, "a"), 1e-5)


def test_features_are_ranked_by_their_standardised_contrast_and_clamped_in_multiples_of_the_peak():
    """Feature 1 differs most, but feature 2 most reliably."""
    sizes = {"A": (9, 2.1), "B": (1, 1.9), "a": (3, 1.1), "b": (1, 0.9)}
    model = transparent({letter: one * W[1] + two * W[2] - W[0] for letter, (one, two) in sizes.items()})
    ranking = steering.rank_features(model, orthonormal(), ["A", "B"], ["a", "b"])
    assert ranking["feature"].tolist() == [2, 1]  # the others are off but for rounding
    close(
        ranking.set_index("feature").loc[[2, 1], ["contrast", "peak"]].to_numpy(), [[10, 2.1], [3 / 8.5**0.5, 9]], 1e-3
    )
    found = steering.clamp(model, ["A", "B"], ["a", "b"], sae=orthonormal(), feature=2, times=3)
    close(residuals(model.steered(found), "b")[-1] @ W[2], 6.3)
    with pytest.raises(InputError, match="Feature 0 has not been seen to fire"):
        steering.clamp(model, ["A", "B"], ["a", "b"], sae=orthonormal(), feature=0, times=3)


@pytest.mark.parametrize(
    ("kind", "settings", "more"),
    [
        (StandardSAE, StandardSAEConfig, {}),
        (StandardSAE, StandardSAEConfig, {"apply_b_dec_to_input": False}),
        (JumpReLUSAE, JumpReLUSAEConfig, {}),
        (GatedSAE, GatedSAEConfig, {}),
        (TopKSAE, TopKSAEConfig, {"k": 5}),
        (TopKSAE, TopKSAEConfig, {"k": 5, "rescale_acts_by_decoder_norm": True}),
    ],
)
def test_each_architecture_encodes_and_decodes_as_saelens_does(kind, settings, more):
    torch.manual_seed(0)
    sae, states = kind(settings(d_in=32, d_sae=64, **more)).requires_grad_(False), torch.randn(20, 32)
    sae.cfg.metadata.hook_name = "blocks.2.hook_resid_pre"
    for weight in sae.parameters():
        weight += 0.3 * torch.randn_like(weight)
    found = autoencoders._converted(sae)
    close(found.encode(states), sae.encode(states))
    close(found.encode(states) @ found.decoder + found.offset, sae(states), 1e-3)
    assert found.layer == 1 and found.encode(states).any()


@pytest.fixture(scope="module")
def trained(toy_pair, toy_probe, tmp_path_factory):
    folder, options = tmp_path_factory.mktemp("sae"), {"features": 96, "active": 8, "steps": 300}
    return folder, steering.train_sae(toy_pair.finetuned, layer=3, out=folder, pairs=toy_probe.split()[0], **options)


def test_a_trained_autoencoder_reconstructs_and_opens_in_saelens(toy_pair, trained):
    folder, sae = trained
    assert sae.quality["explained_variance"] > 0.6 and 7 < sae.quality["active"] <= 8
    states = residuals(toy_pair.finetuned, "cafe-i", 3)
    close(
        steering.load_sae(toy_pair.finetuned, folder).encode(states), SAE.load_from_disk(folder).encode(states).detach()
    )
    assert json.loads(sae.to_json())["features"] == 96 and "96 features at block 3" in repr(sae)


def test_a_relu_autoencoder_gets_sparser_with_its_penalty(toy_pair):
    weak, strong = (steering.train_sae(toy_pair.finetuned, layer=3, features=64, l1=l1, steps=150) for l1 in (0.05, 3))
    assert strong.quality["active"] < weak.quality["active"] / 2 and weak.quality["explained_variance"] > 0.6


def test_an_autoencoder_of_other_weights_or_sites_is_refused(toy_pair, llama, trained):
    with pytest.raises(InputError, match="made for other weights: its model"):
        steering.load_sae(toy_pair.pretrained, trained[0])
    foreign = SAE.load_from_disk(trained[0])
    foreign.cfg.metadata.isri = None
    assert steering.load_sae(toy_pair.finetuned, foreign).layer == 3
    with pytest.raises(InputError, match=r"made for other weights: of .* it explains"):
        steering.load_sae(isri.Model.load(tiny.network(seed=5), tokenizer=tiny.tokenizer()), foreign)
    foreign.cfg.metadata.hook_name = "blocks.3.hook_mlp_out"
    with pytest.raises(InputError, match="hook_mlp_out"):
        steering.load_sae(toy_pair.finetuned, foreign)
    with pytest.raises(InputError, match="may be stored as a pickle"):
        steering.load_sae(llama.pair.finetuned, "gpt2-small-hook-z-kk:blocks.0.hook_z")


def test_a_chosen_clamp_is_judged_on_pairs_that_the_autoencoder_never_saw(toy_pair, toy_probe, trained):
    trial = isri.steer(toy_pair.finetuned, toy_probe, "sae", sae=trained[1], budget=0.2)
    assert (
        trial.record["task"]["pairs"] == 20 and trial.gain.low > 0 and trial.steering.method.startswith("sae feature")
    )
    assert isri.steer(toy_pair.finetuned, toy_probe, "sae", sae=trained[1], seed=1).record["task"]["pairs"] < 20


def test_the_commands(result, trained, toy_patch):
    assert result("steer train-sae TUNED PROBE --layer 4 --features 32 --active 4 --steps 20 --out sae")["layer"] == 4
    assert len(result("steer features TUNED sae PROBE")) > 3
    toy_patch.save("patch.safetensors")
    assert len(result("steer features TUNED sae --of patch.safetensors")["top"]) == 20
    trial = result(f"steer sae TUNED PROBE --sae {trained[0]} --feature 3 --times 0")
    assert trial["steering"]["parts"][0]["value"] == 0
