from types import SimpleNamespace

import pytest

from burnish.workers.host import fitness
from burnish.workers.host.fitness import Fitness


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=1, monotonic=lambda: clock.now)
    monkeypatch.setattr(fitness, "time", clock)
    return clock


def fail(host, job, *, certain=False):
    return host.note_failure("b", job, "why", lambda: not certain, is_certain=lambda: certain)


def test_one_poisonous_job_or_scattered_ones_bar_no_host():
    host = Fitness(20)
    assert not any(fail(host, "b/0") for _ in range(5))
    for job in range(5):
        host.note_success("b")
        assert not fail(host, f"b/{job}")
    assert host.is_ready and host.problem is None


def test_a_host_that_fails_job_after_job_pauses_for_longer_each_time(clock):
    host = Fitness(20)
    assert [fail(host, f"b/{job}") for job in range(3)] == [False, False, True]
    for pause in (5, 10, 20):
        clock.now += pause - 1
        host.probe_again()
        assert (host.is_ready, host.skipped, host.problem) == (False, ["b"], "batch b: why")
        clock.now += 1
        host.probe_again()
        assert host.is_ready and not host.skipped
        assert fail(host, "b/9")


@pytest.mark.parametrize(("cover", "patience"), [("uncovered", 10), ("abandoned", 60)])
def test_a_bad_host_waits_for_a_good_one_before_it_fails_jobs(clock, cover, patience):
    host = Fitness(20)
    fail(host, "b/0", certain=True)
    for seconds, state, skipped in [
        (0, cover, 1),
        (patience - 1, cover, 1),
        (1, cover, 0),
        (0, "covered", 1),
    ]:
        clock.now += seconds
        host.note_cover({"b": state})
        assert len(host.skipped) == skipped


def test_a_bad_host_stays_unready_after_the_batch_until_it_does_some_job():
    host = Fitness(20)
    fail(host, "b/0", certain=True)
    host.note_cover({"b": "ended"})
    assert not host.is_ready
    host.note_success("c")
    host.note_cover({"b": "ended"})
    assert host.is_ready and host.problem is None
