"""Jobs that crash their engine or pass a limit."""

import re
import shutil
from pathlib import Path

import psutil

from burnish.kernels.threads import usable_cores
from tests.queued.fleet import is_gone
from tests.queued.models import SAMPLES, assert_tiny_result, read_summary, write_models
from tests.queued.servers import SECRET_KEY, until


def test_a_crashing_job_fails_after_three_attempts_and_hurts_no_other(fleet):
    write_models(fleet.models, "hold.onnx", "segfault.onnx", "z.onnx")
    shutil.copy(SAMPLES / "invalid" / "cycle.onnx", fleet.models / "with-cycle.onnx")
    worker = fleet.worker(engines=2, ready=False, variables={"AWS_SECRET_ACCESS_KEY": SECRET_KEY})
    batch = fleet.submit()
    until(lambda: batch.status().failed == 2)
    fleet.release("hold.onnx")
    ended = batch.wait(90)

    assert (ended.done, ended.failed) == (2, 2)
    jobs = read_summary(fleet.out, batch.id)["jobs"]
    attempts = {name: job["attempts"] for name, job in jobs.items()}
    assert attempts == {"hold.onnx": 1, "segfault.onnx": 3, "with-cycle.onnx": 1, "z.onnx": 1}
    assert "SIGSEGV" in jobs["segfault.onnx"]["cause"]
    assert "about to fall over, holding ***" in jobs["segfault.onnx"]["cause"]
    assert SECRET_KEY not in worker.log.read_text()
    assert jobs["with-cycle.onnx"]["cause"].startswith("the graph has a cycle")
    assert not (fleet.out / "segfault.onnx").exists()

    # Once the causes are mended, `retry` runs those two and no others.
    fleet.release("segfault.onnx")
    write_models(fleet.models, "with-cycle.onnx")
    fleet.command("retry", batch.id, "--wait")
    assert sorted(worker.finished()) == sorted(jobs)
    assert not worker.events("job skipped")
    assert read_summary(fleet.out, batch.id)["totals"]["done"] == 4
    assert_tiny_result(fleet.out / "segfault.onnx")


def test_a_full_disk_is_named(staffed):
    batch = staffed.submit(write_models(staffed.models, "full.onnx"))
    cause = staffed.command("wait", batch.id, status=1).stderr
    assert Path(re.search(r": (/\S+): No space left on device", cause)[1]).is_dir()


def test_a_job_past_its_time_limit_is_killed_and_named(fleet):
    write_models(fleet.models, "hold.onnx")
    worker = fleet.worker("--time-limit", "0.01")
    [first_engine] = worker.engines()
    batch = fleet.submit()
    [failure] = until(lambda: [event for event in worker.events("job failed") if "result" in event])
    assert "3 attempts" in failure["cause"] and "time limit of 0.01 s" in failure["cause"]
    ended = batch.wait(90)
    assert (ended.failed, ended.summary_error) == (1, None)
    assert is_gone(first_engine.pid)


def test_a_job_past_its_memory_limit_is_killed_and_named(fleet):
    write_models(fleet.models, "hog.onnx", "z.onnx")
    fleet.worker("--memory-limit", "450MiB", ready=False)
    batch = fleet.submit()
    assert batch.wait(120).done == 1
    assert "memory limit of 450 MiB" in read_summary(fleet.out, batch.id)["jobs"]["hog.onnx"]["cause"]


def test_an_engine_that_dies_while_idle_costs_no_attempt(fleet):
    worker = fleet.worker()
    [engine] = worker.engines()
    engine.kill()
    until(lambda: is_gone(engine.pid))
    batch = fleet.submit(write_models(fleet.models, "a.onnx"))
    assert batch.wait(90).succeeded
    assert read_summary(fleet.out, batch.id)["jobs"]["a.onnx"]["attempts"] == 1
    # The thread that started its successor keeps to one core, and must not pass that on.
    assert worker.engines()[0].cpu_affinity() == psutil.Process().cpu_affinity()


def test_a_worker_outlives_a_cleaning_of_the_temporary_folder(fleet):
    fleet.worker()
    shutil.rmtree(fleet.scratch)
    batch = fleet.submit(write_models(fleet.models, "a.onnx"))
    assert batch.wait(90).succeeded
    assert read_summary(fleet.out, batch.id)["jobs"]["a.onnx"]["attempts"] == 1


def test_a_worker_that_cannot_restart_its_engine_steps_aside_until_it_can_and_still_drains(fleet):
    worker = fleet.worker(lease=3)
    shutil.rmtree(fleet.scratch)
    fleet.scratch.touch()
    failing = fleet.submit(write_models(fleet.models, "a.onnx"))
    assert "no engine can be started" in failing.wait(90).summary_error
    assert worker.events("cannot work on batch")

    fleet.scratch.unlink()
    until(lambda: worker.events("takes jobs of batch"))
    batch = fleet.submit(write_models(fleet.folder / "later", "hold.onnx"))
    fleet.held("hold.onnx")
    worker.process.terminate()
    until(lambda: worker.events("draining"))
    fleet.release("hold.onnx")
    assert (worker.process.wait(90), batch.status().done) == (0, 1)


def test_engines_share_the_cores(fleet):
    engines = fleet.worker(engines=2).engines()
    assert [engine.environ()["BURNISH_THREADS"] for engine in engines] == [
        str(max(usable_cores() // 2, 1))
    ] * 2


def test_a_worker_whose_engines_cannot_start_does_not_join(fleet):
    (fleet.folder / "broken").mkdir()
    (fleet.folder / "broken" / "onnx.py").write_text("raise SystemExit('libonnx is damaged')")
    batch = fleet.submit(write_models(fleet.models, "a.onnx"))
    variables = {"PYTHONPATH": str(fleet.folder / "broken")}
    assert (
        "libonnx is damaged"
        in fleet.command("worker", "--concurrency", 1, status=1, variables=variables).stderr
    )
    assert batch.status().queued == 1
