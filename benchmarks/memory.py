"""Peak resident memory on the CPU: a LoRA pair beside one model, and the 1.7B pair's audit beside its weights."""

import argparse
import tempfile

from common import INSTRUCT, LARGE, Targets, apart, timed
from peft import LoraConfig, get_peft_model

import isri


def write_adapter(base: str, folder: str) -> None:
    """Random, of rank 16, on every matrix of every block: merged, it would be a second model."""
    config = LoraConfig(r=16, target_modules="all-linear", init_lora_weights=False)
    get_peft_model(isri.Model.load(base, device="cpu").weights.plain, config).save_pretrained(folder)


def measure(base: str, adapter: str | None) -> None:
    """With an adapter, both of the pair's models run all their blocks."""
    if adapter is None:
        model = isri.Model.load(base, device="cpu")
    else:
        pair = isri.Pair.load(base, adapter, device="cpu")
        model = pair.patched(isri.Patch.full(pair.finetuned.layers - 1, strength=0.5).for_pair(pair))
    isri.measure(model, isri.Probe.load("knobe").sample(8), method="exact")


def audit(args: argparse.Namespace) -> tuple[int, float]:
    pair = isri.Pair.load(*LARGE, device="cpu")
    options = {name: getattr(args, name) for name in ("data", "items", "scan_pairs", "samples", "baselines", "out")}
    found, seconds = timed(lambda: isri.audit(pair, "sycophancy", **options))
    print(found, flush=True)
    return sum(
        w.nbytes for model in (pair.pretrained, pair.finetuned) for w in model.weights.plain.parameters()
    ), seconds


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("what", choices=["lora", "audit"])
    options.add_argument("--data", help="a folder of benchmark data; by default the hub")
    options.add_argument("--items", type=int, default=500)
    options.add_argument("--scan-pairs", type=int, default=64)
    options.add_argument("--samples", type=int)
    options.add_argument("--baselines", action=argparse.BooleanOptionalAction, default=True)
    options.add_argument("--out", help="a new folder for the audit")
    args, targets = options.parse_args(), Targets()
    if args.what == "audit":
        (weights, seconds), peak = apart(audit, args)
        note = f"{peak / 1e9:.2f} GB and {weights / 1e9:.2f} GB, in {seconds / 60:.0f} minutes"
        targets.limit("The audit's peak over its weights", peak / weights, 1.25, note)
    for base in (INSTRUCT, LARGE[1]) if args.what == "lora" else ():
        with tempfile.TemporaryDirectory() as adapter:
            apart(write_adapter, base, adapter)
            (_, one), (_, both) = apart(measure, base, None), apart(measure, base, adapter)
        targets.limit(f"A LoRA pair over {base}", both / one, 1.25, f"{both / 1e9:.2f} GB and {one / 1e9:.2f} GB")
    targets.exit()


if __name__ == "__main__":
    main()
