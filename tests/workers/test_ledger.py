"""The ledger on a real Redis, driven through any order of events by workers that are only tokens."""

import json
from collections import Counter
from datetime import UTC, datetime

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from burnish.pipeline.options import Options
from burnish.workers import queues
from burnish.workers.host.policy import MOST_OUTAGES
from burnish.workers.ledger.batches import Batches
from burnish.workers.ledger.connection import Connection
from burnish.workers.ledger.leases import Leases, new_token
from burnish.workers.records import BatchRecord, JobRecord, Outcome
from burnish.workers.setbacks import Retry, Setbacks
from burnish.workers.settings import load_settings
from burnish.workers.status import WorkerStatus
from tests.queued.servers import Redis
from tests.tools import require

BATCH = BatchRecord(id="b", kind="convert", destination="/out", options=Options(), created=datetime.now(UTC))


class Ledger:
    def __init__(self, redis):
        chosen = load_settings(redis_url=redis.url)
        connection = Connection(chosen)
        self.client = redis.client
        self.batches = Batches(connection, chosen)
        self.leases = Leases(connection, WorkerStatus(name="w", version="0", devices=("cpu",)), 1000)

    def submit(self, count):
        self.client.flushall()
        records = [
            JobRecord(name=f"{i}.onnx", source=f"/in/{i}.onnx").model_dump_json() for i in range(count)
        ]
        for _ in range(2):  # As when the answers are lost.
            self.batches.open(BATCH, count)
            self.batches.add("b", [(i, queues.CPU, record) for i, record in enumerate(records)])
        self.batches.seal("b")

    def pop(self):
        message = next(filter(None, map(self.client.rpop, queues.WITH_GPU)), None)
        return message and json.loads(json.loads(message)["body"])[0][0]

    def claim(self):
        job_id = self.pop()
        return job_id and self.leases.claim(job_id, new_token())

    def let_time_pass(self):
        for _ in range(2):
            for timers in ("burnish:leases", "burnish:due"):
                self.client.zunionstore(timers, {timers: 0})
            self.leases.reap(trust_leases=True, most_outages=MOST_OUTAGES)


@pytest.fixture(scope="module")
def ledger(tmp_path_factory):
    redis = Redis(require("redis-server", "valkey-server"), tmp_path_factory.mktemp("redis"))
    yield Ledger(redis)
    redis.kill()


EVENTS = ["claim"] * 4 + ["done", "failed", "give back", "lose message", "time", "cancel", "retry"]


@settings(
    max_examples=150, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
@given(events=st.lists(st.tuples(st.sampled_from(EVENTS), st.integers(0, 9)), min_size=5, max_size=40))
def test_every_job_gets_exactly_one_outcome(ledger, events):
    ledger.submit(4)
    claims, accepted = [], {}

    def finish(claim, state):
        if claim.job is None:
            ledger.leases.finish(claim, Outcome(state="done"))
        elif ledger.leases.finish(claim, Outcome(state=state)):
            token, _ = accepted.setdefault(claim.job_id, (claim.token, state))
            assert token == claim.token

    for event, pick in events:
        claim = claims[-1 - pick % len(claims)] if claims else None
        if event == "claim" and (claim := ledger.claim()):
            assert ledger.leases.claim(claim.job_id, new_token()) is None
            assert ledger.leases.claim(claim.job_id, claim.token) == claim
            claims.append(claim)
        elif event in ("done", "failed") and claim:
            finish(claim, event)
        elif event == "give back" and claim:
            ledger.leases.give_back(claim, Retry(Setbacks(), delay=pick % 2 * 1000))
        elif event == "lose message":
            ledger.pop()
        elif event == "time":
            ledger.let_time_pass()
        elif event == "cancel":
            ledger.batches.cancel("b")
        elif event == "retry" and not ledger.client.zscore("burnish:leases", "b/summary"):
            ledger.batches.retry("b")
            accepted = {job: outcome for job, outcome in accepted.items() if outcome[1] != "failed"}
        status = ledger.batches.status("b")
        counts = (status.queued, status.running, status.done, status.failed, status.cancelled)
        assert min(counts) >= 0 and sum(counts) == status.total == 4

    # A lost message shows only once the jobs that were put ahead of it are taken, so time passes after each.
    ledger.let_time_pass()
    while job_id := ledger.pop():
        if claim := ledger.leases.claim(job_id, new_token()):
            finish(claim, "done")
        ledger.let_time_pass()

    status, entries = ledger.batches.status("b"), ledger.batches.entries("b")
    assert status.state == "ended"
    states = Counter(entry.state for entry in entries.values())
    assert states == +Counter(done=status.done, failed=status.failed, cancelled=status.cancelled)
    ended = {f"b/{index}": entry.state for index, entry in entries.items() if entry.state != "cancelled"}
    assert ended == {job: state for job, (_, state) in accepted.items()}
    assert not status.cancelled or "cancel" in dict(events)
    assert [key for key in ledger.client.keys("*:batch:*") if ledger.client.ttl(key) < 0] == []
    assert not ledger.client.exists(
        "burnish:leases", "burnish:due", *(f"{q}:places" for q in queues.WITH_GPU)
    )


def test_a_job_whose_hosts_keep_vanishing_fails_in_the_end(ledger):
    ledger.submit(1)
    for _ in range(MOST_OUTAGES):
        assert ledger.claim().job_id == "b/0"
        ledger.let_time_pass()
    assert ledger.batches.entries("b")[0].cause == "gave up after 12 attempts: its worker w was lost"


def test_a_backlog_is_not_mistaken_for_lost_messages(ledger):
    ledger.submit(3)
    ledger.pop()
    ledger.let_time_pass()
    assert [ledger.pop() for _ in range(4)] == ["b/0", "b/1", "b/2", None]


def test_a_full_redis_still_lets_jobs_finish(ledger):
    ledger.submit(1)
    ledger.client.config_set("maxmemory", 1)
    try:
        ledger.leases.beat({}, takes_gpu_work=False)
        for _ in ("the job", "the summary"):
            claim = ledger.claim()
            assert ledger.leases.renew(claim)
            assert ledger.leases.finish(claim, Outcome(state="done"))
    finally:
        ledger.client.config_set("maxmemory", 0)
    assert ledger.batches.status("b").succeeded
