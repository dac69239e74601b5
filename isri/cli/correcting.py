"""The commands under `isri profile` that run a model."""

import json
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option, Typer

import isri
from isri.cli import options as o
from isri.cli import output
from isri.cli.profiles import Actor, Correction, Name, Version, opened

app = Typer()


def _profiles(store: Any, model: str, where: o.Where, actor: str | None = None) -> Any:
    if actor is not None:  # before the model loads
        store.check_signer(actor)
    return isri.Profiles(store, isri.Model.load(model, **where))


def _conclude(result: Any, as_json: bool) -> None:
    """So that a job notices, the status is 1 for a rejected version, and for a refreshed one that is not live."""
    output.show(result, as_json)
    record = result.to_dict()
    if record.get("status", "").startswith("rejected") or any(
        v["status"] != "live" for v in record.get("versions", ())
    ):
        raise Exit(1)


@app.command()
@opened
@o.placed
def propose(
    model: o.OneModel,
    name: Name,
    actor: Actor,
    shared: Annotated[bool, Option("--shared", help="For every tenant's requests.")] = False,
    domain: Annotated[str | None, Option(help="For every request in this domain of the owner's.")] = None,
    method: Annotated[str, Option(help="caa or repe.")] = "caa",
    layer: Annotated[str | None, Option(help="One block or several. By default it is chosen.")] = None,
    budget: o.Budget = None,
    strength: Annotated[float | None, Option(help="With --layer, instead of a budget.")] = None,
    data: o.Data = None,
    seed: o.Seed = 0,
    as_json: o.Json = False,
    *,
    store: Any,
    where: o.Where,
) -> None:
    """Extract a new version of a correction from its pairs, and run the gate."""
    fit = {"method": method, "layer": layer and o.numbers(layer), "budget": budget, "strength": strength, "seed": seed}
    profiles = _profiles(store, model, where, actor)
    _conclude(isri.propose(profiles, actor, name, shared=shared, domain=domain, data=data, **fit), as_json)


@app.command()
@opened
@o.placed
def gate(
    model: o.OneModel,
    correction: Correction,
    version: Version = None,
    data: o.Data = None,
    as_json: o.Json = False,
    *,
    store: Any,
    where: o.Where,
) -> None:
    """Judge a version, as the platform."""
    _conclude(isri.run_gate(_profiles(store, model, where, "platform"), correction, version, data=data), as_json)


@app.command()
@opened
@o.placed
def refresh(
    model: o.OneModel, actor: Actor, data: o.Data = None, as_json: o.Json = False, *, store: Any, where: o.Where
) -> None:
    """Bring a tenant's corrections to a new model or another tier, from their pairs."""
    _conclude(isri.refresh(_profiles(store, model, where, actor), actor, data=data), as_json)


@app.command()
@opened
@o.placed
def retrain(
    base: o.OneModel,
    conversations: Annotated[list[Path], Argument(help="Alpaca, ShareGPT or chat-messages files.")],
    actor: Actor,
    out: o.Adapter,
    rank: Annotated[int, Option(min=1)] = 16,
    epochs: float = 3,
    rate: float = 2e-4,
    data: o.Data = None,
    seed: o.Seed = 0,
    as_json: o.Json = False,
    *,
    store: Any,
    where: o.Where,
) -> None:
    """The weekly cycle: train the tenant's LoRA (QLoRA with --bits 4), retire its vectors, and refresh them."""
    model, settings = _profiles(store, base, where, actor).model, {"rank": rank, "epochs": epochs, "rate": rate}
    _conclude(isri.retrain(store, actor, model, conversations, out, data=data, seed=seed, **settings), as_json)


@app.command()
@opened
@o.placed
def export(
    model: o.OneModel,
    actor: Actor,
    out: o.Adapter,
    steps: Annotated[int, Option(min=1)] = 200,
    data: o.Data = None,
    seed: o.Seed = 0,
    as_json: o.Json = False,
    *,
    store: Any,
    where: o.Where,
) -> None:
    """Write the tenant's own corrections into its LoRA."""
    profiles = _profiles(store, model, where, actor)
    output.show(isri.export_profile(profiles, actor, out, steps=steps, data=data, seed=seed), as_json)


@app.command()
@opened
@o.placed
def generate(
    model: o.OneModel,
    prompts: o.Prompts,
    tenants: Annotated[list[str], Option("--as", help="The tenant of all prompts, or one for each.")],
    max_new_tokens: o.NewTokens = 64,
    temperature: o.Temperature = 0.0,
    seed: o.Seed = 0,
    as_json: o.Json = False,
    *,
    store: Any,
    where: o.Where,
) -> None:
    """Answer under each tenant's profile, in one batch, with receipts."""
    from isri.escaping import printable

    if len(tenants) not in (1, len(prompts)):
        raise isri.InputError(f"Give --as once, or once for each of the {len(prompts)} prompts.")
    requests = list(zip(tenants * (len(prompts) // len(tenants)), prompts, strict=True))
    replies = _profiles(store, model, where).generate(requests, max_new_tokens, temperature=temperature, seed=seed)
    if as_json:
        print(
            json.dumps({"replies": [{"text": text, "receipt": found.to_dict()} for text, found in replies]}, indent=2)
        )
    else:
        print("\n\n".join(f"{printable(text)}\n\n{found}" for text, found in replies))
