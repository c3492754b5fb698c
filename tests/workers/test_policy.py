import pytest

from burnish.workers import queues
from burnish.workers.engine.protocol import Reply
from burnish.workers.host.policy import decide
from burnish.workers.setbacks import Retry, Setbacks


def steps(verdict, setbacks=None):
    step = decide(Reply(verdict=verdict, cause="why"), setbacks or Setbacks(), lease_seconds=20)
    return [step, *steps(verdict, step.setbacks)] if isinstance(step, Retry) else [step]


def test_a_refusal_is_final():
    [outcome] = steps("refused")
    assert (outcome.state, outcome.cause) == ("failed", "why")


def test_a_crash_gets_three_attempts_whatever_the_outages():
    *retries, outcome = steps("crashed", Setbacks(outages=11))
    assert [retry.delay for retry in retries] == [0, 0]
    assert outcome.cause == "gave up after 3 attempts: why"


def test_an_outage_backs_off_on_a_budget_of_its_own():
    *retries, outcome = steps("outage", Setbacks(crashes=2))
    assert [retry.delay for retry in retries] == [1, 2, 4, 8, 16, 32, 60, 60, 60, 60, 60]
    assert outcome.cause == "gave up after 12 attempts: why"


def test_an_interruption_costs_nothing():
    assert decide(Reply(verdict="interrupted"), Setbacks(2, 11), 20) == Retry(Setbacks(2, 11))


@pytest.mark.parametrize(
    ("kind", "size", "urgent", "queue"),
    [
        ("sort", 100, False, "burnish:gpu"),
        ("sort", 100, True, "burnish:gpu:urgent"),
        ("sort", 99, False, "burnish:cpu"),
        ("convert", 10**12, True, "burnish:cpu:urgent"),
    ],
)
def test_routing(kind, size, urgent, queue):
    assert queues.route(kind, size, urgent, gpu_min_bytes=100) == queue


@pytest.mark.parametrize(("waiting", "gpu_workers", "last"), [(8, 2, "burnish:cpu"), (9, 2, "burnish:gpu")])
def test_idle_cpu_engines_help_gpu_workers_that_are_behind(waiting, gpu_workers, last):
    backlog = dict.fromkeys(queues.WITH_GPU, 0) | {queues.GPU: waiting}
    assert queues.for_cpu_engines(backlog, gpu_workers)[-1] == last
