"""What shows only in a process of its own: imports, signals and pipes."""

import os
import subprocess
import sys

import pytest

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
