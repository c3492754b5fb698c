"""A batch's life: submission, priority, cancelling, resuming and expiry."""

import json
import signal

import pytest

from burnish.pipeline.errors import BadInputError, OptionError
from burnish.pipeline.options import Options
from burnish.workers.errors import QueueError
from burnish.workers.settings import load_settings
from burnish.workers.submit.batch import Batch
from burnish.workers.submit.plan import make_plan
from burnish.workers.submit.producer import Producer
from tests.queued.fleet import is_gone
from tests.queued.models import assert_tiny_result, read_report, read_summary, tiny_model, write_models
from tests.queued.servers import until


def test_the_commands_take_a_batch_from_submission_to_its_report(staffed):
    write_models(staffed.models, "a.onnx", "deep/er/Café 2.ONNX")
    (staffed.models / "page.onnx").write_text("<!DOCTYPE html><html>Not found</html>")

    batch_id = staffed.command("submit", "in", "--out", "out").stdout.strip()
    waited = staffed.command("wait", batch_id, status=1)

    assert "page.onnx" in waited.stderr and "HTML" in waited.stderr
    assert waited.stdout.endswith(f"Report: {staffed.out}/_batches/{batch_id}/report.html\n")
    status = json.loads(staffed.command("status", batch_id, "--json").stdout)
    expected = {
        "batch": batch_id,
        "total": 3,
        "queued": 0,
        "running": 0,
        "done": 2,
        "failed": 1,
        "cancelled": 0,
    }
    assert status.items() >= expected.items()
    assert_tiny_result(staffed.out / "deep/er/Café 2.ONNX")
    summary = read_summary(staffed.out, batch_id)
    assert (summary["totals"]["verified"], summary["totals"]["unverified"]) == (2, 0)
    assert summary["jobs"]["a.onnx"]["report"] == read_report(staffed.out / "a.onnx")
    assert "page.onnx" in (staffed.out / "_batches" / batch_id / "report.html").read_text()


def test_submitting_again_skips_only_what_is_up_to_date(staffed):
    names = ["changed.onnx", "older.onnx", "removed.onnx", "report.onnx", "same.onnx"]
    write_models(staffed.models, *names)
    assert staffed.submit().wait(90).skipped == 0

    (staffed.models / "changed.onnx").write_bytes(tiny_model(offset=2))
    older = read_report(staffed.out / "older.onnx") | {"version": "0.0.1"}
    (staffed.out / "older.onnx.json").write_text(json.dumps(older))
    (staffed.out / "removed.onnx").unlink()
    (staffed.out / "report.onnx.json").unlink()
    again = staffed.submit()
    assert again.wait(90).succeeded

    jobs = read_summary(staffed.out, again.id)["jobs"]
    assert [name for name in names if jobs[name]["skipped"]] == ["same.onnx"]
    assert_tiny_result(staffed.out / "changed.onnx", offset=2)
    assert_tiny_result(staffed.out / "report.onnx")
    assert staffed.submit().wait(90).skipped == 5
    assert staffed.submit(force=True).wait(90).skipped == 0
    other_options = staffed.submit(verify=False).wait(90)
    assert (other_options.skipped, other_options.verified, other_options.unverified) == (0, 0, 5)


def test_a_failed_conversion_leaves_the_earlier_result_alone(staffed):
    assert staffed.submit(write_models(staffed.models, "a.onnx")).wait(90).succeeded
    (staffed.models / "a.onnx").write_bytes(tiny_model()[:40])
    assert staffed.submit().wait(90).failed == 1
    assert_tiny_result(staffed.out / "a.onnx")


def test_an_urgent_batch_passes_a_large_one_and_cancel_stops_the_large_one(fleet):
    write_models(fleet.models, "hold-1.onnx", "hold-2.onnx", *(f"m{number}.onnx" for number in range(2500)))
    worker = fleet.worker(ready=False)
    large = fleet.submit()
    fleet.held("hold-1.onnx")
    urgent = fleet.submit(write_models(fleet.folder / "urgent", "urgent.onnx"), priority=True)
    fleet.release("hold-1.onnx")
    assert urgent.wait(90).succeeded
    [engine] = fleet.held("hold-2.onnx")
    assert worker.finished() == ["hold-1.onnx", "urgent.onnx"]

    [listed] = json.loads(fleet.command("status", "--json").stdout)["workers"]
    assert (listed["devices"], listed["jobs"]) == (["cpu"], [f"{large.id}: hold-2.onnx"])

    assert json.loads(fleet.command("cancel", large.id, "--json").stdout)["queued"] == 0
    ended = large.wait(90)
    assert (ended.done, ended.cancelled, ended.running) == (1, 2501, 0)
    assert is_gone(engine) and not (fleet.out / "hold-2.onnx").exists()
    assert read_summary(fleet.out, large.id)["totals"]["cancelled"] == 2501
    until(lambda: fleet.redis.client.llen("burnish:cpu") == 0)
    assert large.retry() == ended


def test_a_producer_that_dies_half_way_leaves_a_batch_that_says_so(fleet, s3):
    write_models(fleet.models, *(f"m{number:04}.onnx" for number in range(3000)))
    out = s3.new_prefix()
    fleet.environment |= s3.environment | {"BURNISH_LEASE_SECONDS": "2"}
    producer = fleet.start("submit", "in", "--out", out.url, "--no-verify")
    batch = Batch(producer.stderr.readline().split()[-1], redis_url=fleet.redis.url)
    until(lambda: fleet.redis.client.llen("burnish:cpu"))
    producer.send_signal(signal.SIGKILL)
    until(lambda: batch.status().never_queued)

    fleet.worker(lease=2, roots=[], ready=False)
    waited = fleet.command("wait", batch.id, "--json", status=1)

    status = json.loads(waited.stdout)
    assert 0 < status["done"] == status["total"] == 3000 - status["never_queued"] < 3000
    assert "stopped half way" in waited.stderr
    assert json.loads(out.get(f"_batches/{batch.id}/summary.json"))["never_queued"] == status["never_queued"]
    assert not [name for name in out.names() if "/sources/" in name]


def test_a_producer_queues_again_what_a_crash_has_cost_redis(fleet):
    plan = make_plan([write_models(fleet.models, *(f"{n}.onnx" for n in range(1600)))], fleet.out, Options())
    journals, steps = [], []

    def progress(queued):
        steps.append(queued)
        journals.append(fleet.redis.journal())
        if len(steps) == 2:
            fleet.redis.crash_back_to(journals[0])

    Producer(load_settings(redis_url=fleet.redis.url)).queue(plan, progress)

    assert steps == [500, 1000, 500, 1000, 1500, 1600]
    status = Batch(plan.batch.id, redis_url=fleet.redis.url).status()
    assert (status.queued, status.never_queued, fleet.redis.client.llen("burnish:cpu")) == (1600, 0, 1600)


def test_an_ended_batch_expires_from_redis(staffed, monkeypatch):
    monkeypatch.setenv("BURNISH_KEEP_SECONDS", "1")
    batch = staffed.submit(write_models(staffed.models, "a.onnx"))
    until((staffed.out / "_batches" / batch.id / "summary.json").exists)
    until(lambda: not staffed.redis.client.keys(f"*{batch.id}*"))
    with pytest.raises(QueueError, match="may have expired"):
        batch.status()


def test_nothing_is_queued_when_a_check_fails(fleet):
    write_models(fleet.models, "a/model.onnx", "b/model.onnx")
    with pytest.raises(BadInputError, match="would both be stored as"):
        fleet.submit(fleet.models / "a", fleet.models / "b")
    with pytest.raises(OptionError, match="fp17"):
        fleet.submit(fp17=True)
    with pytest.raises(OptionError, match="no-such-pass"):
        fleet.submit(skip=["no-such-pass"])
    with pytest.raises(OptionError, match="cannot take fp16"):
        fleet.submit(sort_only=True, fp16=True)
    with pytest.raises(BadInputError, match="--verify-inputs"):
        fleet.submit(verify_inputs=fleet.folder / "absent.npz")
    assert fleet.redis.client.dbsize() == 0


def test_wait_can_time_out_and_says_when_no_worker_is_alive(fleet):
    batch = fleet.submit(write_models(fleet.models, "a.onnx"))
    waiting = fleet.start("wait", batch.id)
    with pytest.raises(TimeoutError):
        batch.wait(0.1)
    assert "No worker is alive" in waiting.stderr.readline()
    waiting.send_signal(signal.SIGINT)
    assert waiting.wait(60) == 130
    assert batch.status().queued == 1
