"""The weekly cycle: a tenant's new adapter, and its corrections on that."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from isri.engine.journal import digest
from isri.engine.model import Model
from isri.files import output_folder
from isri.governance.corrections import gate_of, refreshed
from isri.governance.keys import checked_name
from isri.governance.records import Standing, standings
from isri.governance.serving import Profiles, described
from isri.governance.store import Store
from isri.probing import statistics
from isri.probing.conversations import Conversations
from isri.probing.statistics import Estimate
from isri.report.result import Result, plain
from isri.training.adapters import adapter_source, reloaded, save_adapter
from isri.training.finetuning import finetune
from isri.workflows.assessment import task_losses

_MOST_HELD_OUT = 200  # conversations


@dataclass(frozen=True, eq=False, repr=False)
class Retraining(Result):
    folder: Path
    loss_before: Estimate  # on the conversations that were held out, in nats a token
    loss_after: Estimate
    versions: list[Standing]

    def headline(self) -> str:
        losses = f"{self.loss_before:.3f} before, {self.loss_after:.3f} after"
        return f"Wrote the adapter {self.folder}. Held-out loss: {losses}."

    def table(self) -> pd.DataFrame:
        cosines = [found.provenance["cosine"] for found in self.versions]
        return standings(self.versions).table().drop(columns="model").assign(cosine=pd.Series(cosines, dtype=float))

    def to_dict(self) -> dict[str, Any]:
        return plain(vars(self) | {"folder": str(self.folder)})


def retrain(
    store: Store,
    tenant: str,
    base: Model,
    conversations: str | Path | Sequence[str | Path],
    out: str | Path,
    *,
    rank: int = 16,
    epochs: float = 3,
    rate: float = 2e-4,
    data: str | Path | None = None,
    seed: int = 0,
) -> Retraining:
    """Train the tenant's LoRA on `base`, retire its old vectors, and take its corrections through the gate again."""
    tenant, profiles = checked_name(tenant), Profiles(store, base)
    store.check_signer(tenant)
    adapter_source(base)
    chats = Conversations.joined([conversations] if isinstance(conversations, str | Path) else conversations)
    training, held_out = chats.setting_aside(min(len(chats.items) // 10, _MOST_HELD_OUT), seed)
    gate, folder = gate_of(profiles, data), output_folder(out, empty=True)
    before = task_losses([base], held_out)[0]
    save_adapter(finetune(base, training, rank, epochs, rate, seed), base, folder)
    model = reloaded(folder, base, adapter=True)
    losses = statistics.mean(before), statistics.mean(task_losses([model], held_out)[0])
    source = {"hash": digest(sorted(map(repr, chats.items.values()))), "conversations": len(chats.items)}
    settings = {"rank": rank, "epochs": epochs, "rate": rate, "seed": seed}
    record = {"base": profiles.about, "model": described(model), "data": source, "settings": settings, "loss": losses}
    store.log.append(tenant, "retrain", **plain(record))
    return Retraining(folder, *losses, refreshed(Profiles(store, model), tenant, gate))
