"""Workers that are set up wrongly, beside good ones and alone."""

import json

from tests.queued.fleet import get
from tests.queued.models import read_summary, tiny_model, write_models
from tests.queued.servers import free_port, until


def test_a_bad_worker_beside_a_good_one_fails_no_job(fleet, s3):
    """It has a wrong key for the store, and no --local-root."""
    models, out, port = s3.new_prefix(), s3.new_prefix(), free_port()
    names = ["hold.onnx", *(f"m{number}.onnx" for number in range(99))]
    for name in names:
        models.put(name, tiny_model())
    fleet.environment |= s3.environment
    # The good worker is busy, so the bad one has every job to itself.
    good = fleet.worker(ready=False)
    remote = fleet.submit(models.url, out=out.url, verify=False)
    fleet.held("hold.onnx")
    wrong_key = {"AWS_SECRET_ACCESS_KEY": "another-secret"}
    bad = fleet.worker("--metrics-port", port, roots=[], variables=wrong_key, ready=False)
    until(lambda: bad.events("attempt ended"))
    assert "access is denied" in bad.events("cannot work on batch")[0]["message"]
    local = fleet.submit(write_models(fleet.models, "a.onnx", "b.onnx"))
    until(lambda: len(bad.events("attempt ended")) == 2)

    assert (get(port, "/readyz")[0], get(port, "/healthz")[0]) == (503, 200)
    for line in ("burnish_worker_ready 0.0", "burnish_worker_barred_batches 2.0", 'outcome="handed_back"'):
        assert line in get(port, "/metrics")[1]
    told = fleet.command("status")
    assert "not ready" in told.stdout
    assert f"-{bad.process.pid}-" in told.stderr and "without --local-root" in told.stderr

    fleet.release("hold.onnx")
    assert remote.wait(180).succeeded and local.wait(90).succeeded
    assert len(good.finished()) == 102 and len(bad.events("attempt ended")) == 2
    assert json.loads(out.get(f"_batches/{remote.id}/summary.json"))["totals"]["done"] == 100
    assert read_summary(fleet.out, local.id)["totals"]["done"] == 2


def test_a_lone_bad_worker_fails_the_jobs_by_name_and_comes_back_once_it_can_work(fleet, s3, link):
    models, out, port = s3.new_prefix(), s3.new_prefix(), free_port()
    for number in range(5):
        models.put(f"{number}.onnx", tiny_model())
    batch = fleet.submit(models.url, out=out.url)
    link.status = 403
    variables = s3.environment | {"AWS_ENDPOINT_URL": link.url}
    worker = fleet.worker("--metrics-port", port, lease=3, variables=variables, ready=False)

    waited = fleet.command("wait", batch.id, status=1)

    causes = [line for line in waited.stderr.splitlines() if line.startswith("error: ") and ".onnx: " in line]
    assert len(causes) == 5
    assert all("access is denied" in cause and f"-{worker.process.pid}-" in cause for cause in causes)
    assert get(port, "/readyz")[0] == 503

    link.status = None
    until(lambda: get(port, "/readyz")[0] == 200)
    batch.retry()
    assert batch.wait(90).succeeded
    assert out.names()


def test_retry_says_when_no_worker_is_alive(fleet):
    batch = fleet.submit(write_models(fleet.models, "a.onnx"))
    assert "No worker is alive" in fleet.command("retry", batch.id).stderr
