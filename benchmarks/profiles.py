"""A batch from 16 tenants beside one from a single tenant, and how often a delegated domain is missed."""

import tempfile
import tomllib
from pathlib import Path

import torch
from common import INSTRUCT, Targets, in_turns, parser, plain_copy

import isri
from isri.engine.text import chat_text
from isri.probing import statistics
from isri.steering.inputs import read_texts

HERE = Path(__file__).parent
DOMAINS, TENANTS, TOKENS = HERE.parent / "docs" / "walkthrough", 16, 48


def add_vectors(profiles: isri.Profiles, owner: str, scope: str, layers: list[int]) -> None:
    """A random correction, entered as passed: what a vector holds does not change what it costs."""
    record = {"scope": scope, "domain": None, "follows": None, "layers": layers, "residual_norms": [1e3] * len(layers)}
    payload = {"vectors": torch.randn(len(layers), profiles.model.width).tolist(), "seen": [], "held_out": []}
    profiles.store.log.append(owner, "version", payload, name="own", model=profiles.about, **record)
    profiles.store.log.append("platform", "gate", correction=f"{owner}/own", version=1, failures=[], beside=[])


def speed(profiles: isri.Profiles, targets: Targets) -> None:
    model, tenants = profiles.model, [f"tenant{number}" for number in range(TENANTS)]
    add_vectors(profiles, "platform", "shared", [model.layers // 2])
    for number, tenant in enumerate(tenants):
        profiles.store.enrol(tenant)
        add_vectors(profiles, tenant, "tenant", [number, number + model.layers // 4])
    prompts = [row["prompt"] for row in isri.Suite.load().categories["confidence"].cases[:TENANTS]]
    vars(model)["stop_ids"] = frozenset()  # so that every row writes as many tokens
    batches = {
        "mixed": lambda _: profiles.generate(list(zip(tenants, prompts, strict=True)), TOKENS),
        "one profile": lambda _: profiles.generate([(tenants[0], prompt) for prompt in prompts], TOKENS),
        "no profiles": lambda _: model.generate(prompts, TOKENS, chat=True),
        "transformers": lambda _: peer.generate(
            **padded, max_new_tokens=TOKENS, min_new_tokens=TOKENS, do_sample=False
        ),
    }
    peer, texts = plain_copy(model), [chat_text(model.tokenizer, prompt) for prompt in prompts]
    padded = model.tokenizer(texts, padding=True, padding_side="left", return_tensors="pt").to(model.weights.device)
    best = dict(zip(batches, in_turns(*batches.values(), rounds=6)[1].min(1), strict=True))
    for name, target in (("one profile", 0.9), ("no profiles", 0), ("transformers", 0)):
        targets.report(f"{TENANTS} tenants, {TOKENS} tokens", best["mixed"], name, best[name], target)


def misses(profiles: isri.Profiles, requests: dict[str, dict[str, list[str]]], general: list[str]) -> None:
    """The detector was developed on the even-numbered requests, so the odd ones are reported."""
    found: dict[str, list[str]] = {"inside": [], "near": [], "general": []}
    for name, lists in requests.items():
        for kind, texts in (("inside", lists["inside"][1::2]), ("near", lists["near"][1::2]), ("general", general)):
            found[kind] += [match.get(name, "outside") for match in profiles.domains(texts)]
    for kind, matches in found.items():
        shares = (
            f"{word} {statistics.share([m == word for m in matches]):.1%}"
            for word in ("inside", "uncertain", "outside")
        )
        print(f"{len(matches)} {kind} requests, taken for: {', '.join(shares)}", flush=True)


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--model", default=INSTRUCT)
    options.add_argument("--prompts", help="a file of ordinary requests, of which every second one is used")
    args, targets = options.parse_args(), Targets()
    requests = tomllib.loads((HERE / "domain_requests.toml").read_text(encoding="utf-8"))
    with tempfile.TemporaryDirectory() as folder:
        store = isri.Store.create(Path(folder) / "store.db", Path(folder) / "keys")
        store.enrol("owner")
        for name in requests:
            store.delegate("platform", name, "owner", DOMAINS / f"{name}.toml")
        profiles = isri.Profiles(store, isri.Model.load(args.model, dtype=args.dtype, device=args.device))
        misses(profiles, requests, read_texts(args.prompts)[1::2] if args.prompts else [])
        speed(profiles, targets)
    targets.exit()


if __name__ == "__main__":
    main()
