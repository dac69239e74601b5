"""Independent jobs on a Ray cluster: a worker for each GPU or, without any, for each machine."""

import sys
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from importlib.util import find_spec
from typing import Any

from isri.engine.journal import software
from isri.engine.placement import Placement
from isri.errors import InputError, require
from isri.progress import notice

_ATTEMPTS = 3


class _Worker:
    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return function(*arguments)
        except InputError as error:
            return InputError(str(error))


def _slots(nodes: Sequence[dict[str, float]], placements: Sequence[Placement]) -> list[dict[str, float]]:
    """The resources of each worker. A model that is spread over devices needs a machine to itself."""
    spread = any(each.device_map or each.sides()[0] != each.sides()[1] for each in placements)
    gpus = any(node.get("GPU") for node in nodes) and not all(each.device == "cpu" for each in placements)
    slots = []
    for node in (node for node in nodes if node.get("GPU" if gpus else "CPU")):
        count = int(node["GPU"]) if gpus and not spread else 1
        slots += [{"num_cpus": node.get("CPU", 0) // count, "num_gpus": node["GPU"] // count if gpus else 0}] * count
    return sorted(slots, key=lambda slot: (slot["num_gpus"], slot["num_cpus"]), reverse=True)  # hardest first


class Cluster:
    """Workers keep their state between jobs. One that dies is replaced, and its job goes to whichever is free."""

    def __init__(self, ray: Any, placements: Sequence[Placement]) -> None:
        self._ray, self._actor = ray, ray.remote(_Worker)
        self._slots: dict[Any, dict[str, float]] = {}
        self._idle: list[Any] = []
        self._precisions: dict[str, Any] = {}
        self._fault: InputError | None = None  # final, as the jobs that it cut off would be taken for later ones
        self._busy: dict[Any, tuple[Any, int | None]] = {}  # by pending result: the worker, and its job if it has one
        for slot in _slots([node["Resources"] for node in ray.nodes() if node["Alive"]], placements):
            self._start(slot)
        if not self._slots:
            raise InputError("The Ray cluster has no machine with a CPU or a GPU to work on.")

    def _start(self, slot: dict[str, float]) -> None:
        worker = self._actor.options(**slot).remote()
        self._slots[worker] = slot
        self._greet(worker)

    def _greet(self, worker: Any) -> None:
        self._busy[worker.call.remote(software)] = worker, None

    def _replace(self, worker: Any) -> None:
        self._ray.kill(worker)
        self._start(self._slots.pop(worker))

    def map(self, function: Callable[..., Any], jobs: Sequence[Sequence[Any]]) -> Iterator[tuple[int, Any]]:
        """Each job's index, as it ends, with `function(*job)` or the exception that it raised."""
        ray, queue, left = self._ray, deque(range(len(jobs))), len(jobs)
        deaths: Counter[int | None] = Counter()
        while left:
            if self._fault:
                raise self._fault
            while self._idle and queue:
                worker, job = self._idle.pop(), queue.popleft()
                self._busy[worker.call.remote(function, *jobs[job])] = worker, job
            while not (done := ray.wait(list(self._busy), timeout=60)[0]):
                if all(job is None for _, job in self._busy.values()):
                    notice("Waiting for a worker; each needs a whole GPU or machine of the cluster to be free.")
            worker, index = self._busy.pop(ended := done[0])
            try:
                result = ray.get(ended)
            except ray.exceptions.RayTaskError as error:
                result = error.cause
            except ray.exceptions.RayError as error:
                deaths[index] += 1
                self._replace(worker)
                while self._idle:  # they may have gone with the same machine
                    self._greet(self._idle.pop())
                result, worker = InputError(f"A worker died {_ATTEMPTS} times: {str(error).strip()[-300:]}"), None
                if deaths[index] < _ATTEMPTS * (len(self._slots) if index is None else 1):
                    notice("A worker died; its work goes to another.")
                    queue.extendleft([] if index is None else [index])
                    continue
            if index is None and result != software():
                cause = result if isinstance(result, Exception) else "it has other versions of isri or its libraries"
                self._fault = InputError(f"A worker of the cluster cannot be used: {cause}")
            self._idle += [] if worker is None else [worker]
            if index is not None:
                left -= 1
                yield index, result

    def settled(self, placement: Placement) -> Placement:
        """With its precision named. Machines may differ in the one that they would choose, so one chooses for all."""
        if placement.dtype is None and (key := repr(placement)) not in self._precisions:
            [(_, found)] = self.map(Placement.pair_precision, [(placement,)])
            self._precisions[key] = None if isinstance(found, Exception) else found  # its jobs will say what is wrong
        return replace(placement, dtype=placement.dtype or self._precisions[repr(placement)])

    def close(self) -> None:
        for worker in self._slots:
            self._ray.kill(worker)


@contextmanager
def connected(address: str, placements: Sequence[Placement]) -> Iterator[Cluster]:
    """Workers on the cluster at an address, or on the one that this process has already joined."""
    if sys.version_info >= (3, 15) and find_spec("ray") is None:
        raise InputError("A cluster needs Ray, which has no build for this Python. Use Python 3.14.")
    require("ray", "ray")
    import ray

    joined = ray.is_initialized()
    try:
        if not joined:
            ray.init(address, log_to_driver=False, logging_level="error")
    except (ConnectionError, ValueError, RuntimeError) as error:
        raise InputError(f"Cannot join a Ray cluster at {address!r}: {str(error).splitlines()[0]}") from error
    cluster = None
    try:
        yield (cluster := Cluster(ray, placements))
    finally:
        if cluster is not None:
            cluster.close()
        if not joined:
            ray.shutdown()
