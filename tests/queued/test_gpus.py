"""Routing between workers with and without a GPU. The GPU is a stand-in for CuPy that claims one."""

import json
import os
from pathlib import Path

import numpy as np
import pytest

from burnish.kernels import gpu
from tests.kernels.emulation import library
from tests.queued.fleet import is_gone
from tests.queued.models import read_report, read_summary, write_models
from tests.queued.servers import until
from tests.tools import ROOT, require


@pytest.fixture(autouse=True)
def small_graphs_count_as_large(no_real_fleet_or_store, monkeypatch):
    monkeypatch.setenv("BURNISH_GPU_MIN_BYTES", "4KiB")


def with_gpu(machine, cupy="gpu_stand_in", **variables):
    path = [str(Path(__file__).parent / cupy), str(ROOT), machine.environment["PYTHONPATH"]]
    return {"PYTHONPATH": os.pathsep.join(path), "CUDA_VISIBLE_DEVICES": "3", **variables}


def write_chain(path, nodes):
    path.parent.mkdir(exist_ok=True)
    np.savez(path, src=np.arange(nodes - 1), dst=np.arange(1, nodes))
    return path


def test_large_sorts_go_to_the_gpu_worker_while_there_is_one(fleet):
    gpu_worker = fleet.worker(variables=with_gpu(fleet))
    [listed] = json.loads(fleet.command("status", "--json").stdout)["workers"]
    assert listed["devices"] == ["cuda:3 (Stand-in)"]

    # With its own queue empty, the GPU engine takes ordinary work, which keeps it busy here.
    fleet.submit(write_models(fleet.folder / "ordinary", "hold.onnx"))
    fleet.held("hold.onnx")
    cpu_worker = fleet.worker("--device", "cpu", lease=2)
    write_chain(fleet.models / "large.npz", 1000)
    write_chain(fleet.models / "small.npz", 10)
    batch = fleet.submit(sort_only=True)
    until(cpu_worker.finished)
    assert fleet.redis.client.llen("burnish:gpu") == 1
    fleet.release("hold.onnx")
    assert batch.wait(90).succeeded
    assert (gpu_worker.finished(), cpu_worker.finished()) == (["hold.onnx", "large.npz"], ["small.npz"])

    gpu_worker.process.terminate()
    gpu_worker.process.wait(60)
    assert fleet.submit(write_chain(fleet.folder / "later.npz", 1000), sort_only=True).wait(90).succeeded
    assert cpu_worker.finished() == ["small.npz", "later.npz"]


def test_quantizing_jobs_wait_for_a_gpu_only_in_a_fleet_that_has_one(fleet):
    def backlog():
        return [fleet.redis.client.llen(f"burnish:{queue}") for queue in ("cpu", "gpu")]

    write_models(fleet.models, *(f"{number}.onnx" for number in range(6)))
    without_gpu = fleet.submit(variants=["int8"])
    assert backlog() == [6, 0]
    without_gpu.cancel()

    fleet.submit(write_models(fleet.folder / "ordinary", "hold.onnx"))
    fleet.worker(variables=with_gpu(fleet), ready=False)
    fleet.held("hold.onnx")
    batch = fleet.submit(variants=["int8"])
    assert backlog() == [0, 6]

    # The GPU's engine stays busy, so a CPU worker helps out.
    fleet.worker("--device", "cpu", ready=False)
    until(lambda: batch.status().queued <= 4)


def test_one_engine_has_the_gpu_and_the_other_leaves_its_queue_alone(fleet):
    worker = fleet.worker(engines=2, variables=with_gpu(fleet))
    visible = {engine.pid: engine.environ()["CUDA_VISIBLE_DEVICES"] for engine in worker.engines()}
    assert sorted(visible.values()) == ["", "3"]

    write_models(fleet.models, "hold.onnx", "large.onnx", "small.onnx")
    for name in ("hold.onnx", "large.onnx"):
        with (fleet.models / name).open("ab") as model:
            model.write(b"\x32\x80\x40" + b" " * 8192)  # A long doc_string.
    batch = fleet.submit(sort_only=True)
    [engine] = fleet.held("hold.onnx")
    assert visible[engine] == "3"
    assert until(worker.finished) == ["small.onnx"]
    assert fleet.redis.client.llen("burnish:gpu") == 1
    fleet.release("hold.onnx")
    assert batch.wait(90).succeeded


def test_a_job_that_crashes_the_gpus_engine_ends_on_the_cpu(fleet):
    fleet.worker(variables=with_gpu(fleet, GPU_CRASHES="1"), ready=False)
    batch = fleet.submit(write_chain(fleet.models / "large.npz", 1000), sort_only=True)
    assert batch.wait(90).succeeded
    assert read_summary(fleet.out, batch.id)["jobs"]["large.npz"]["attempts"] == 2
    assert read_report(fleet.out / "large.npz")["sort"]["device"] == "cpu"


def test_a_cuda_fault_restarts_the_engine_and_its_job_ends_on_the_cpu(fleet):
    kernels = library.build(require("g++"), gpu.source(), fleet.folder)
    variables = with_gpu(fleet, "gpu_emulated", EMULATED_KERNELS=str(kernels))
    worker = fleet.worker("--device", "cuda", variables=variables)
    [first_engine] = worker.engines()

    def device_of(name):
        batch = fleet.submit(write_chain(fleet.folder / name, 1000), sort_only=True)
        assert batch.wait(120).succeeded
        assert read_summary(fleet.out, batch.id)["jobs"][name]["attempts"] == 1
        assert np.load(fleet.out / name)["order"].tolist() == list(range(1000))
        return read_report(fleet.out / name)["sort"]["device"]

    assert device_of("before.npz") == "cuda"
    (fleet.faults / "cuda-fault").touch()
    assert device_of("during.npz") == "cpu"
    assert worker.events("restarted after a CUDA fault") and is_gone(first_engine.pid)
    (fleet.faults / "cuda-fault").unlink()
    assert device_of("after.npz") == "cuda"


def test_a_worker_that_must_have_a_gpu_says_why_it_has_none(fleet):
    variables = with_gpu(fleet, CUDA_VISIBLE_DEVICES="")
    refusal = fleet.command("worker", "--device", "cuda", status=1, variables=variables)
    assert "CUDA_VISIBLE_DEVICES is empty" in refusal.stderr
    refusal = fleet.command(
        "worker", "--device", "cuda", "--concurrency", 1, status=1, variables=with_gpu(fleet)
    )
    assert "does not work" in refusal.stderr and "cudaErrorDevicesUnavailable" in refusal.stderr


def test_doctor_tries_each_gpu(machine):
    findings = json.loads(machine.command("doctor", "--json", status=1, variables=with_gpu(machine)).stdout)
    [problem] = [finding["text"] for finding in findings["findings"] if finding["level"] == "problem"]
    assert "cuda:3" in problem and "cudaErrorDevicesUnavailable" in problem
