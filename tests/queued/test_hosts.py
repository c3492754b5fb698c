"""Hosts that die, freeze or are told to leave, and a Redis server that restarts."""

import json
import signal
import time

from tests.queued.fleet import finish, is_gone
from tests.queued.models import assert_tiny_result, read_summary, write_models
from tests.queued.servers import until

LEASE = 2


def test_a_dead_hosts_job_restarts_ahead_of_the_backlog(fleet):
    write_models(fleet.models, "hold-1.onnx", "hold-2.onnx", "x.onnx", "y.onnx")
    doomed = fleet.worker(lease=LEASE)
    batch = fleet.submit()
    [engine] = fleet.held("hold-1.onnx")
    survivor = fleet.worker(lease=LEASE)
    fleet.held("hold-2.onnx")

    doomed.process.kill()
    until(lambda: is_gone(engine))
    until(lambda: survivor.events("recovered from a lost worker"))
    fleet.release("hold-1.onnx")
    fleet.release("hold-2.onnx")

    assert batch.wait(90).succeeded
    assert survivor.finished() == ["hold-2.onnx", "hold-1.onnx", "x.onnx", "y.onnx"]
    assert read_summary(fleet.out, batch.id)["jobs"]["hold-1.onnx"]["attempts"] == 2
    assert sorted(path.name for path in (fleet.out / "_batches" / batch.id).iterdir()) == [
        "jobs.csv",
        "report.html",
        "summary.json",
    ]


def test_a_host_that_freezes_while_storing_and_wakes_later_changes_nothing(fleet):
    write_models(fleet.models, "midway.onnx")
    frozen = fleet.worker(lease=LEASE)
    batch = fleet.submit()
    fleet.held("midway.onnx")
    assert (fleet.out / "midway.onnx").exists() and not (fleet.out / "midway.onnx.json").exists()

    frozen.signal_host(signal.SIGSTOP)
    fleet.release("midway.onnx")
    fleet.worker(lease=LEASE)
    ended = batch.wait(90)
    report = (fleet.out / "midway.onnx.json").read_bytes()
    frozen.signal_host(signal.SIGCONT)
    until(lambda: frozen.events("attempt ended"))

    assert (ended.total, ended.done) == (1, 1) and batch.status() == ended
    assert frozen.finished() == []
    assert (fleet.out / "midway.onnx.json").read_bytes() == report
    assert_tiny_result(fleet.out / "midway.onnx")


def test_a_message_that_vanishes_with_its_worker_is_published_again(fleet):
    write_models(fleet.models, "a.onnx", "b.onnx")
    batch = fleet.submit()
    assert fleet.redis.client.rpop("burnish:cpu")
    fleet.worker(lease=LEASE, ready=False)
    assert batch.wait(90).done == 2


def test_a_job_that_outlasts_its_lease_and_a_redis_restart_runs_once(fleet):
    write_models(fleet.models, "hold.onnx")
    batch = fleet.submit()
    workers = [fleet.worker(lease=LEASE, ready=False) for _ in range(2)]
    waiting = fleet.start("wait", batch.id, "--json")
    fleet.held("hold.onnx")
    for worker in workers:
        worker.await_ready()
    until(lambda: any(client["cmd"] == "brpoplpush" for client in fleet.redis.client.client_list()))

    # The passing of time is the fault here: more than a lease with Redis, then more than one without.
    time.sleep(1.5 * LEASE)
    fleet.redis.kill()
    time.sleep(1.5 * LEASE)
    fleet.redis.start()
    later = fleet.submit(write_models(fleet.folder / "later", "a.onnx"))
    assert later.wait(90).succeeded
    time.sleep(LEASE / 2)
    fleet.release("hold.onnx")

    waited = finish(waiting)
    assert json.loads(waited.stdout)["done"] == 1 and "trying again" in waited.stderr
    assert len(fleet.held("hold.onnx")) == 1
    assert read_summary(fleet.out, batch.id)["jobs"]["hold.onnx"]["attempts"] == 1


def test_sigterm_finishes_the_running_job_and_takes_no_other(fleet):
    write_models(fleet.models, "hold.onnx", "x.onnx")
    worker = fleet.worker(ready=False)
    batch = fleet.submit()
    [engine] = fleet.held("hold.onnx")

    worker.signal_host(signal.SIGTERM)
    until(lambda: worker.events("draining"))
    fleet.release("hold.onnx")

    assert worker.process.wait(60) == 0
    status = batch.status()
    assert (status.done, status.running, status.queued) == (1, 0, 1)
    assert is_gone(engine) and not list(fleet.scratch.iterdir())
    assert json.loads(fleet.command("status", "--json").stdout)["workers"] == []
    assert worker.events("has left")


def test_a_second_signal_gives_the_running_job_back(fleet):
    write_models(fleet.models, "hold.onnx")
    worker = fleet.worker(ready=False)
    batch = fleet.submit()
    [engine] = fleet.held("hold.onnx")

    worker.process.send_signal(signal.SIGINT)
    until(lambda: worker.events("draining"))
    worker.process.send_signal(signal.SIGINT)

    assert worker.process.wait(60) == 0
    assert (batch.status().queued, batch.status().running) == (1, 0)
    assert is_gone(engine)


def test_an_idle_worker_leaves_on_sigterm_while_redis_is_away(fleet):
    worker = fleet.worker(lease=LEASE)
    fleet.redis.kill()
    until(lambda: worker.events("cannot reach Redis"))
    worker.process.terminate()
    assert worker.process.wait(60) == 0
