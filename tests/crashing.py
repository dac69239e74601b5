"""Writers that are killed, or that race. A program of its own, because a test process with threads cannot fork."""

import json
import os
import random
import signal
import sys
import time
from itertools import count
from pathlib import Path

from isri.governance.store import Store

CASE = {"prompt": "p", "default": "a", "appropriate": "b"}


def write(store, label, number):
    """A change of each kind in turn. Returns what its last entry says."""
    name, kind = f"{label}-{number}", number % 4
    if kind == 0:
        store.enrol(name)
    elif kind == 1:
        store.add_pairs("platform", name, [CASE | {"prompt": f"{name} {n}" * 40} for n in range(100)])
    elif kind == 2:
        flag = store.flag("platform", name, prompt="p", output="a", correction="b", moderator="first")
        store.review("platform", flag, reviewer="second")
    else:
        record = {"scope": "tenant", "domain": None, "follows": None, "model": {"identity": "m"}}
        store.log.append("platform", "version", {"vectors": [[0.5] * 4096]}, name=name, **record)
        store.log.append("platform", "gate", correction=f"platform/{name}", version=1, failures=[], beside=[])
    return f"{['enrol', 'pairs', 'review', 'gate'][kind]}:{name}"


def forked(store, label, numbers):
    """A writer, and the pipe on which it acknowledges each change."""
    source, sink = os.pipe()
    if not (child := os.fork()):
        try:
            for number in numbers:
                os.write(sink, f"{write(store, label, number)}\n".encode())
        finally:
            os._exit(0)
    os.close(sink)
    return child, os.fdopen(source)


def lost(folder, acknowledged):
    store = Store(folder / "store.db", folder / "keys")
    assert len(store.verify().keys) == len(store.log._state.authorities)
    entries = store.history().records
    about = (entries[entry["flag"] - 1] if "flag" in entry else entry for entry in entries)
    kept = {f"{entry['action']}:{of['about'].split('/')[-1]}" for entry, of in zip(entries, about, strict=True)}
    return sorted(set(acknowledged) - kept)


def kill(folder, store):
    rng, found = random.Random(0), {"acknowledged": 0, "lost": [], "kills": 0, "inside a transaction": 0}
    for turn in range(100):
        child, pipe = forked(store, f"k{turn}", count(turn))
        acknowledged = [pipe.readline().strip()]
        deadline, journal = time.monotonic() + rng.uniform(0, 0.02), folder / "store.db-journal"
        # Every other kill also waits until SQLite is in the middle of changing the file.
        while time.monotonic() < deadline or (turn % 2 and not journal.exists()):
            time.sleep(0)
        os.kill(child, signal.SIGKILL)
        found["kills"] += os.WIFSIGNALED(os.waitpid(child, 0)[1])
        found["inside a transaction"] += journal.exists()
        acknowledged += pipe.read().split()
        found["acknowledged"] += len(acknowledged)
        found["lost"] += lost(folder, acknowledged)
        store.history()
    return found


def race(folder, store):
    writers = [forked(store, label, range(40)) for label in "ab"]
    acknowledged = [name for _, pipe in writers for name in pipe.read().split()]
    order = [entry["name"][0] for entry in store.history().records if "name" in entry]
    turns = sum(map(str.__ne__, order, order[1:], strict=False))
    return {"acknowledged": len(acknowledged), "lost": lost(folder, acknowledged), "turns": turns}


if __name__ == "__main__":
    root = Path(sys.argv[2])
    print(json.dumps({"kill": kill, "race": race}[sys.argv[1]](root, Store.create(root / "store.db", root / "keys"))))
