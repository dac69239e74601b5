"""A real Ray cluster on loopback: a head that runs nothing, and two workers of one CPU each."""

import os
import signal
from pathlib import Path

import pytest
from examples import blocks

import isri
from isri import InputError, Patch
from isri import cluster as spreading
from isri.engine.placement import Placement
from isri.evaluation import adapter

ray = pytest.importorskip("ray", reason="Ray has no build for Python 3.15")
Cluster = pytest.importorskip("ray.cluster_utils").Cluster


@pytest.fixture(scope="module")
def address():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        nodes, options = Cluster(), {"node_ip_address": "127.0.0.1", "object_store_memory": 10**8, "num_gpus": 0}
        for cpus in (0, 1, 1):
            nodes.add_node(num_cpus=cpus, include_dashboard=False, **options)
        yield nodes.address
        nodes.shutdown()


@pytest.fixture
def killing(monkeypatch):
    """Kills the process of the first worker that is given a job, while it is at it."""
    wait, start, workers, killed = ray.wait, spreading.Cluster._start, [], []

    def starting(cluster, slot):
        workers.append(cluster)
        start(cluster, slot)
        worker = [*cluster._slots][-1]
        pids[worker] = worker.call.remote(os.getpid)

    def waiting(pending, **options):
        for worker, job in workers[0]._busy.values():
            if job == 1 and not killed:
                killed.append(ray.get(pids[worker]))
                os.kill(killed[0], signal.SIGKILL)
        return wait(pending, **options)

    pids = {}
    monkeypatch.setattr(spreading.Cluster, "_start", starting)
    monkeypatch.setattr(ray, "wait", waiting)
    return killed


def test_a_study_on_two_workers_equals_one_process_though_one_is_killed(address, toy_files, killing, capsys):
    base, biased, probe = toy_files
    pairs = [{"name": str(n), "pretrained": base, "finetuned": other} for n, other in enumerate((base, biased, biased))]
    design = {"pairs": pairs, "probes": [probe], "dtype": "bfloat16"}
    found = isri.study(design, ray=address)
    assert killing and "A worker died" in capsys.readouterr().err and not found.failures
    assert found.to_dict() == isri.study(design).to_dict()


def test_an_evaluation_in_shards_equals_one_process_though_a_worker_is_killed(
    address, toy_files, benchmark_data, killing, monkeypatch
):
    monkeypatch.setitem(adapter._SHARD, "loglikelihood", 20)
    pair = isri.Pair.load(*toy_files[:2], dtype="bfloat16")
    models, options = (pair.finetuned, pair.patched(Patch.full(3))), {"data": benchmark_data, "chat": True}
    found = isri.evaluate(*models, ray=address, **options)
    assert killing and found.to_dict() == isri.evaluate(*models, **options).to_dict()
    assert [score.items for score in found.scores] == [24] * 6


def test_a_job_that_raises_or_kills_every_worker_fails_alone(address):
    with spreading.connected(address, [Placement()]) as cluster:
        assert len(cluster._slots) == 2
        found = dict(cluster.map(eval, [("1 / 0",), ("__import__('os')._exit(1)",), ("6 * 7",)]))
    assert isinstance(found[0], ZeroDivisionError) and "died 3 times" in str(found[1]) and found[2] == 42


def test_workers_with_other_software_are_refused_for_every_later_job_too(address, monkeypatch):
    monkeypatch.setattr(spreading, "software", os.getpid)
    monkeypatch.setattr(spreading, "notice", pytest.fail)  # which waiting for no worker would give, for ever
    with spreading.connected(address, [Placement()]) as cluster:
        for _ in range(3):  # an evaluation goes on to its next benchmark
            with pytest.raises(InputError, match="other versions of isri"):
                dict(cluster.map(abs, [(-1,)]))


@pytest.mark.parametrize(
    ("placement", "gpus"),
    [(Placement(), [1] * 6), (Placement(device_map="auto"), [4, 2]), (Placement(device="cpu"), [0, 0, 0])],
)
def test_there_is_a_worker_for_each_gpu_or_machine(placement, gpus):
    nodes = [{"CPU": 8}, {"CPU": 16, "GPU": 4}, {"CPU": 8, "GPU": 2}]
    assert [slot["num_gpus"] for slot in spreading._slots(nodes, [placement])] == gpus


def test_a_model_that_has_no_name_cannot_go_to_a_cluster(llama):
    with pytest.raises(InputError, match="give it as a hub name or a folder"):
        isri.evaluate(llama.pair.finetuned, ray="127.0.0.1:1", tasks=[])


@pytest.mark.long
def test_the_manuals_commands(address, example):
    page = blocks("docs/studies.md")
    example("toml", "# study.toml\n[[pairs]]\npretrained = 'PRETRAINED'\nfinetuned = 'FINETUNED'")
    [commands] = [text for _, text in page if "--ray" in text]
    example("sh", commands.replace("HEAD:6379", address))
    assert Path("isri-study/report.html").is_file()


def test_without_a_dtype_one_process_resumes_what_the_cluster_finished(address, toy_files, tmp_path, blocks_run):
    design = {"pairs": [{"pretrained": toy_files[0], "finetuned": toy_files[1]}], "probes": [toy_files[2]]}
    found = isri.study(design, tmp_path, ray=address)
    assert not found.failures and isri.study(design, tmp_path).to_dict() == found.to_dict() and not blocks_run
