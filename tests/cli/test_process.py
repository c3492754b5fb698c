"""What shows only in a process of its own: imports, signals and pipes."""

import os
import signal
import subprocess
import sys

import pytest

from tests.tools import ROOT

MODEL = ROOT / "examples/efficientnet.onnx"
BURNISH = [sys.executable, "-m", "burnish"]
OPTIMIZER = {"numba", "onnx", "onnxruntime"}
FLEET = {"celery", "kombu", "obstore", "redis"}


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
    os.mkfifo(inputs)
    command = [*BURNISH, "optimize", MODEL, "out.onnx", "--verify-inputs", inputs]
    # Opening the pipe returns once the command has opened it too, and so is at work.
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process, inputs.open("wb"):
        process.send_signal(signal.SIGINT)
        assert "Traceback" not in process.communicate()[1]
    assert process.returncode == 130
    assert list(tmp_path.iterdir()) == [inputs]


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
