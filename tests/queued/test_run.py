"""`burnish run`, with a private Redis and without."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.queued.fleet import finish, is_gone
from tests.queued.models import SAMPLES, assert_tiny_result, read_summary, write_models
from tests.queued.servers import until


@pytest.fixture(params=["queued", "direct"])
def mode(request, machine):
    server = Path(request.getfixturevalue("redis_program")) if request.param == "queued" else None
    machine.environment["PATH"] = str(server.parent if server else machine.scratch)
    return request.param


def test_good_bad_and_crashing_models_in_one_run(machine, mode):
    write_models(machine.models, "a.onnx", "sub/[bold]é.onnx", "segfault.onnx")
    shutil.copy(SAMPLES / "invalid" / "git_lfs_pointer.onnx", machine.models)

    done = machine.command("run", "in", "--out", "out", "--concurrency", 2, status=1)

    assert ("without a queue" in done.stderr) == (mode == "direct")
    assert "Git LFS" in done.stderr and "SIGSEGV" in done.stderr
    [row] = [line.split() for line in done.stdout.splitlines() if line.startswith("sub/[bold]é.onnx")]
    assert row[1:3] == ["3", "2"] and row[-1] == "verified"
    *_, counts, last_line = done.stdout.splitlines()
    assert counts == "2 of 4 done (2 verified), 2 failed"
    page = Path(last_line.removeprefix("Report: "))
    assert sorted(path.name for path in page.parent.iterdir()) == ["jobs.csv", "report.html", "summary.json"]
    assert read_summary(machine.out, page.parent.name)["jobs"]["segfault.onnx"]["attempts"] == 3
    assert_tiny_result(machine.out / "sub/[bold]é.onnx")
    assert not list(machine.scratch.iterdir())


def test_ctrl_c_leaves_nothing_behind_and_the_same_command_resumes(machine, mode):
    write_models(machine.models, "a.onnx", "midway.onnx", "z.onnx")
    command = ("run", ".", "--out", "out", "--concurrency", 1, "--json")
    run = machine.start(*command)
    machine.held("midway.onnx")
    children = psutil.Process(run.pid).children(recursive=True)
    assert len(children) == (2 if mode == "queued" else 1)

    os.killpg(run.pid, signal.SIGINT)

    assert "resume" in finish(run, 130).stderr
    assert all(is_gone(child.pid) for child in children)
    assert not list(machine.scratch.iterdir()) and not list((machine.out / "_batches").iterdir())
    machine.release("midway.onnx")
    status = json.loads(machine.command(*command).stdout)
    assert (status["total"], status["done"], status["skipped"]) == (3, 3, 1)
    assert_tiny_result(machine.out / "in/midway.onnx")


def test_a_sort_is_not_called_unverified(machine, mode):
    write_models(machine.models, "a.onnx")
    told = machine.command("run", "in", "--out", "out", "--sort-only").stdout
    assert " sorted" in told and "verified" not in told.partition("Report:")[0]


def test_a_killed_run_takes_its_processes_along_and_the_next_removes_its_files(machine, redis_program):
    write_models(machine.models, "midway.onnx")
    machine.environment["PATH"] = str(Path(redis_program).parent)
    run = machine.start("run", "in", "--out", "out")
    machine.held("midway.onnx")
    children = psutil.Process(run.pid).children(recursive=True)
    run.kill()
    until(lambda: all(is_gone(child.pid) for child in children))
    assert list(machine.scratch.iterdir()) and list(machine.out.glob("_batches/*/tmp/*/*"))

    machine.release("midway.onnx")
    machine.command("run", "in", "--out", "out")
    assert not list(machine.scratch.iterdir()) and not list(machine.out.glob("_batches/*/tmp"))
    assert sorted(path.name for path in machine.out.iterdir()) == [
        "_batches",
        "midway.onnx",
        "midway.onnx.json",
    ]


def test_run_ends_when_its_redis_is_killed(machine, redis_program):
    write_models(machine.models, "hold.onnx")
    machine.environment["PATH"] = str(Path(redis_program).parent)
    run = machine.start("run", "in", "--out", "out")
    [engine] = machine.held("hold.onnx")
    [server] = [child for child in psutil.Process(run.pid).children() if child.pid != engine]
    server.kill()
    assert "private Redis server has stopped" in finish(run, 1).stderr
    assert is_gone(engine)


def test_run_refuses_to_overwrite_its_sources_or_to_take_a_wrong_limit(machine):
    write_models(machine.models, "a.onnx")
    assert "would overwrite" in machine.command("run", "in", "--out", "in", status=1).stderr
    for limit in ("lots", "8"):
        refusal = machine.command("run", "in", "--out", "out", "--memory-limit", limit, status=2)
        assert "--memory-limit" in refusal.stderr
    assert [path.name for path in machine.models.iterdir()] == ["a.onnx"]


def test_run_starts_its_engines_before_it_imports_the_queue():
    script = "import sys, burnish.cli.main, burnish.workers.standalone.running; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "burnish.workers.host.engine_pool" in modules
    assert not {"celery", "redis", "pydantic_settings", "numpy"}.intersection(modules)
