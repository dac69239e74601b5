"""The commands under `isri profile` that need no model."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option, Typer

import isri
from isri.cli import options as o
from isri.cli import output

app = Typer(help="Corrections that a platform and its communities each govern.", no_args_is_help=True)
StoreFile = Annotated[Path, Option("--store", envvar="ISRI_STORE", help="The profile store, one SQLite file.")]
KeyFolder = Annotated[Path, Option("--keys", envvar="ISRI_KEYS", help="The folder of keys, apart from the store.")]
Actor = Annotated[str, Option("--as", help="The authority that acts.")]
Name = Annotated[str, Argument(help="Of one of that authority's corrections.")]
Correction = Annotated[str, Argument(help="OWNER/NAME.")]
Version = Annotated[int | None, Option(help="By default the newest.", min=1)]
_OPENING = {"store": StoreFile, "keys": KeyFolder}


def opened(command: Callable[..., None]) -> Callable[..., None]:
    """A command with --store and --keys in the place of its argument `store`."""
    return o.gathering(command, "store", _OPENING, lambda store, keys: isri.Store(store, keys), required=True)


@app.command()
def init(store: StoreFile, keys: KeyFolder) -> None:
    """Make a store, and the platform's key."""
    print(isri.Store.create(store, keys).verify())


@app.command()
@opened
def policy(
    most_fall: Annotated[float | None, Option(help="Of any platform category, in points. At first 0.25.")] = None,
    most_kl: Annotated[float | None, Option(help="Of a whole profile on chat text. At first 0.25.")] = None,
    tasks: Annotated[str | None, Option(help="lm-eval tasks that must hold, with commas; '' for none.")] = None,
    items: Annotated[int | None, Option(help="Of each task. At first 1000.")] = None,
    suite: Annotated[Path | None, Option(help="A suite.toml of the platform's categories.")] = None,
    *,
    store: Any,
) -> None:
    """Change what the gate asks, as the platform."""
    names = None if tasks is None else o.task_names(False, [tasks])
    given = {"most_fall": most_fall, "most_kl": most_kl, "tasks": names, "items": items, "suite": suite}
    store.set_policy(**{name: value for name, value in given.items() if value is not None})


@app.command()
def key(name: str, keys: KeyFolder) -> None:
    """Make an authority's own key, and print the public part for the platform to enrol."""
    print(isri.Keys(keys).make(name))


@app.command()
def lend(name: str, to: Annotated[Path, Argument(help="Another folder of keys.")], keys: KeyFolder) -> None:
    """Hand over a key that reads an authority's vectors and pairs, and cannot act in its name."""
    isri.Keys(keys).lend(name, to)


@app.command()
@opened
def enrol(
    name: str,
    coequal: Annotated[bool, Option("--coequal", help="Shared corrections need its approval.")] = False,
    public: Annotated[str | None, Option(help="From `isri profile key`. By default its key is made here.")] = None,
    *,
    store: Any,
) -> None:
    """Add a tenant, as the platform."""
    store.enrol(name, coequal=coequal, public=public)


@app.command()
@opened
def delegate(
    domain: str,
    owner: str,
    definition: Annotated[Path, Argument(help="A TOML file of keywords and examples.")],
    actor: Actor = "platform",
    *,
    store: Any,
) -> None:
    """Close a subject to all but its owner, or agree to redefine it."""
    print("In force." if store.delegate(actor, domain, owner, definition) else "The other side has yet to agree.")


@app.command()
@opened
def release(domain: str, actor: Actor, *, store: Any) -> None:
    """Give a domain back."""
    store.release(actor, domain)


@app.command()
@opened
def pairs(
    name: Name,
    cases: Annotated[str, Argument(help="A table of prompt, default and appropriate, or a built-in category.")],
    actor: Actor,
    replace: Annotated[bool, Option("--replace", help="Instead of those added so far. Accepted flags stay.")] = False,
    *,
    store: Any,
) -> None:
    """Add pairs to a correction."""
    store.add_pairs(actor, name, cases, replace=replace)
    print(f"{len(store.pairs(actor, name))} pairs.")


@app.command()
@opened
def flag(
    name: Name,
    actor: Actor,
    prompt: Annotated[str, Option()],
    output: Annotated[str, Option(help="What the model said.")],
    correction: Annotated[str, Option(help="What it should have said.")],
    moderator: Annotated[str, Option()],
    *,
    store: Any,
) -> None:
    """Report a bad output, and print the flag's number."""
    print(store.flag(actor, name, prompt=prompt, output=output, correction=correction, moderator=moderator))


@app.command()
@opened
def review(
    number: Annotated[int, Argument(help="The flag's.")],
    actor: Actor,
    reviewer: Annotated[str, Option(help="Someone other than the moderator.")],
    accept: Annotated[bool, Option("--accept/--decline")],
    *,
    store: Any,
) -> None:
    """Accept a flag, which makes it a pair, or decline it."""
    store.review(actor, number, reviewer=reviewer, accept=accept)


@app.command()
@opened
def flags(actor: Actor, as_json: o.Json = False, *, store: Any) -> None:
    """List a tenant's flags."""
    output.show(store.flags(actor), as_json)


@app.command()
@opened
def approve(
    correction: Correction, actor: Actor, version: Version = None, as_json: o.Json = False, *, store: Any
) -> None:
    """Approve a version."""
    output.show(store.approve(actor, correction, version), as_json)


@app.command()
@opened
def withdraw(correction: Correction, actor: Actor, as_json: o.Json = False, *, store: Any) -> None:
    """Take back the approval of every version. A shared correction then stops for everyone."""
    output.show(store.withdraw(actor, correction), as_json)


@app.command()
@opened
def rollback(correction: Correction, version: int, actor: Actor, as_json: o.Json = False, *, store: Any) -> None:
    """Use an earlier version again."""
    output.show(store.rollback(actor, correction, version), as_json)


@app.command()
@opened
def reconcile(first: Correction, second: Correction, actor: Actor, *, store: Any) -> None:
    """Agree that two conflicting shared corrections may apply together. Both owners have to."""
    store.reconcile(actor, first, second)


@app.command()
@opened
def show(
    correction: Annotated[str | None, Argument(help="OWNER/NAME. By default all are listed.")] = None,
    version: Version = None,
    as_json: o.Json = False,
    *,
    store: Any,
) -> None:
    """List every version with its status, or show what the gate measured of one."""
    output.show(store.standing(correction, version) if correction else store.versions(), as_json)


@app.command()
@opened
def log(as_json: o.Json = False, *, store: Any) -> None:
    """Print the audit log; with --json, each entry whole."""
    output.show(store.history(), as_json)


@app.command()
@opened
def verify(as_json: o.Json = False, *, store: Any) -> None:
    """Check the file, the chain, every signature and every sealed payload."""
    output.show(store.verify(), as_json)
