"""burnish as users install it, run outside the checkout."""

import json
import os
import shutil
import site
import subprocess
import sys
import sysconfig
import venv

import pytest
from uv import find_uv_bin

from tests.tools import ROOT, require

LAYERS = ("kernels", "pipeline", "workers")
LEFTOVERS = shutil.ignore_patterns("__pycache__", "*.egg-info")


def run(*command, **settings):
    ended = subprocess.run(command, capture_output=True, text=True, timeout=300, **settings)
    assert ended.returncode == 0, ended.stdout + ended.stderr
    return ended.stdout


def uv(*arguments):
    run(find_uv_bin(), *arguments, "--no-build-isolation", "--offline", "--no-cache", "--no-config")


def wheel(checkout):
    # The wheel is built from the source archive, so this covers both.
    uv("build", checkout, "--python", sys.executable)
    return next(checkout.glob("dist/*.whl"))


def zip_without_links(checkout):
    """Unpacking a zip leaves a small text file in the place of each link."""
    for layer in LAYERS:
        link = checkout / "src/burnish" / layer
        link.unlink()
        link.write_text(f"../../{layer}")
    return shutil.make_archive(checkout.with_name("burnish-main"), "zip", checkout.parent, checkout.name)


def git_url(checkout):
    git = [require("git"), "-C", checkout, "-c", "user.name=test", "-c", "user.email=test@example.com"]
    unconfigured = {"PATH": os.environ["PATH"], "GIT_CONFIG_NOSYSTEM": "1"}
    for arguments in (["init"], ["add", "."], ["commit", "--message", "Test"]):
        run(*git, *arguments, env=unconfigured)
    return f"burnish @ git+{checkout.as_uri()}"


def files_in(folder):
    return {path.relative_to(folder) for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("package", [wheel, git_url, zip_without_links])
def test_an_install_is_whole_and_runs_the_main_job(package, tmp_path):
    checkout = tmp_path / "checkout"
    for folder in ("src", *LAYERS):
        shutil.copytree(ROOT / folder, checkout / folder, symlinks=True, ignore=LEFTOVERS)
    for file in ("pyproject.toml", "setup.py", "README.md", "LICENSE"):
        shutil.copy(ROOT / file, checkout)
    sources = {layer: files_in(checkout / layer) for layer in LAYERS}

    # The new environment borrows this one's libraries. The editable burnish, being a .pth file, stays behind.
    environment = tmp_path / "environment"
    venv.create(environment, symlinks=True)
    packages = environment / sysconfig.get_path("purelib", "venv", {"base": str(environment)})
    (packages / "libraries.pth").write_text("\n".join(site.getsitepackages()))
    uv("pip", "install", "--no-deps", "--python", environment / "bin/python", package(checkout))
    shutil.rmtree(checkout)

    assert {path.name for path in packages.iterdir() if not path.suffix} == {"burnish"}
    assert {layer: files_in(packages / "burnish" / layer) for layer in LAYERS} == sources

    shutil.copy(ROOT / "examples/gpt2.onnx", tmp_path)
    outside = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": ""}}
    imported = run(environment / "bin/python", "-c", "import burnish; print(burnish.__file__)", **outside)
    assert imported.startswith(str(packages))
    if package is not wheel:
        return  # It has the same files as the wheel.
    run(
        environment / "bin/burnish",
        "run",
        "gpt2.onnx",
        "--out",
        "out",
        "--concurrency",
        "1",
        **outside,
    )
    report = json.loads((tmp_path / "out/gpt2.onnx.json").read_text())
    assert report["verification"]["status"] == "verified"
    assert report["result"]["nodes"] < report["source"]["nodes"]
    assert "gpt2.onnx" in next(tmp_path.glob("out/_batches/*/report.html")).read_text()
