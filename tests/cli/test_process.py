"""What shows only in a process of its own: imports, signals and pipes."""

import os
import signal
import subprocess
import sys

import onnx
import pytest

from tests.queued.servers import until
from tests.tools import ROOT

MODEL = ROOT / "examples/efficientnet.onnx"
BURNISH = [sys.executable, "-m", "burnish"]
OPTIMIZER = {"numba", "onnx", "onnxruntime"}
FLEET = {"celery", "kombu", "obstore", "redis"}
CTRL_C_ON_READING_INPUTS = """
import signal, sys
from burnish.__main__ import main

def interrupt(event, arguments):
    if event == "open" and str(arguments[0]).endswith("inputs.npz"):
        signal.raise_signal(signal.SIGINT)

signal.signal(signal.SIGINT, signal.default_int_handler)
sys.addaudithook(interrupt)
main()
"""


@pytest.mark.parametrize(
    ("arguments", "needed", "unwanted"),
    [
        (["--help"], "typer", OPTIMIZER | FLEET | {"numpy", "jinja2"}),
        (["status"], "redis", OPTIMIZER),
        (["optimize", MODEL, "out.onnx"], "onnxruntime", FLEET | {"numba"}),
    ],
)
def test_a_command_imports_only_what_it_needs(arguments, needed, unwanted, tmp_path):
    variables = {"PYTHONPROFILEIMPORTTIME": "1", "BURNISH_REDIS_URL": f"unix://{tmp_path}/absent.sock"}
    ended = subprocess.run([*BURNISH, *arguments], env=os.environ | variables, capture_output=True, text=True)
    imported = {line.rpartition("|")[2].strip() for line in ended.stderr.splitlines()}
    assert needed in imported
    assert not imported & unwanted
    assert "Traceback" not in ended.stderr


def test_ctrl_c_ends_with_130(tmp_path):
    inputs = tmp_path / "inputs.npz"
    inputs.touch()
    arguments = ["optimize", MODEL, "out.onnx", "--verify-inputs", inputs]
    ended = subprocess.run([sys.executable, "-c", CTRL_C_ON_READING_INPUTS, *arguments], capture_output=True)
    assert ended.returncode == 130 and b"Traceback" not in ended.stderr
    assert list(tmp_path.iterdir()) == [inputs]


@pytest.fixture
def endless(tmp_path):
    """A model whose Loop never ends, so onnxruntime never returns to Python."""
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 17]>
        g (float[2] x) => (float[2] y) <bool yes = {1}> {
            same = Identity(x)
            y = Loop("", yes, same) <body = b (int64 i, bool c, float[2] a) => (bool d, float[2] z) {
                d = Identity(c)  z = Sin(a)
            }>
        }
    """)
    onnx.save(model, tmp_path / "endless.onnx")
    return tmp_path / "endless.onnx"


def test_ctrl_c_ends_an_endless_loop_and_leaves_nothing(endless):
    def as_in_a_terminal():
        signal.signal(signal.SIGINT, signal.default_int_handler)

    command = [*BURNISH, "optimize", endless, "out.onnx"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, preexec_fn=as_in_a_terminal) as running:
        until(lambda: any(endless.parent.glob(".burnish-*/*/result")))
        running.send_signal(signal.SIGINT)
        assert (running.wait(30), running.stderr.read()) == (130, b"")
    assert list(endless.parent.iterdir()) == [endless]


@pytest.mark.parametrize(
    ("limit", "told"),
    [("--time-limit=1", "time limit of 1 s"), ("--memory-limit=2MiB", "memory limit of 2 MiB")],
)
def test_a_limit_ends_a_job_with_one_line(endless, limit, told):
    ended = subprocess.run([*BURNISH, "optimize", endless, "out.onnx", limit], capture_output=True, text=True)
    assert (ended.returncode, ended.stderr) == (1, f"error: the job passed its {told}\n")
    assert list(endless.parent.iterdir()) == [endless]


def test_a_name_that_the_terminal_cannot_show_is_spelled_out():
    command = [*BURNISH, "sort", MODEL, "日本.onnx"]
    ended = subprocess.run(command, env=os.environ | {"PYTHONIOENCODING": "latin-1"}, capture_output=True)
    assert ended.returncode == 0 and rb"Wrote \u65e5\u672c.onnx" in ended.stdout


@pytest.mark.parametrize("raised", ["KeyboardInterrupt", "RuntimeError from KeyboardInterrupt()"])
def test_ctrl_c_during_the_imports_ends_with_130(tmp_path, raised):
    (tmp_path / "typer.py").write_text(f"raise {raised}")
    ended = subprocess.run(BURNISH, env=os.environ | {"PYTHONPATH": str(tmp_path)}, capture_output=True)
    assert (ended.returncode, ended.stderr) == (130, b"")


def test_a_closed_pipe_is_no_error_to_report():
    reader, writer = os.pipe()
    os.close(reader)
    ended = subprocess.run([*BURNISH, "passes", "--json"], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert ended.stderr == b""
