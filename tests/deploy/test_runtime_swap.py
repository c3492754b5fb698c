"""onnxruntime and onnxruntime-gpu install the same files. Two tiny wheels with their names stand in."""

import re
import shlex
import subprocess
import sys
import sysconfig
import venv
import zipfile

from burnish.workers.host.doctor import examine_runtime
from tests.tools import ROOT


def write_wheel(folder, name):
    stem = f"{name.replace('-', '_')}-1.0"
    files = {
        "onnxruntime/__init__.py": f"# {name}",
        f"{stem}.dist-info/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n",
        f"{stem}.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    record = f"{stem}.dist-info/RECORD"
    with zipfile.ZipFile(folder / f"{stem}-py3-none-any.whl", "w") as wheel:
        for path, text in (files | {record: "".join(f"{path},,\n" for path in [*files, record])}).items():
            wheel.writestr(path, text)


def test_doctor_notices_a_mixed_install_and_the_documented_swap_mends_it(tmp_path):
    for name in ("onnxruntime", "onnxruntime-gpu"):
        write_wheel(tmp_path, name)
    venv.create(home := tmp_path / "environment", symlinks=True)
    packages = sysconfig.get_path("purelib", "venv", {"base": home})

    def run(commands):
        for command in commands.split(" && "):
            pip = [sys.executable, "-m", "pip", "--python", home / "bin/python", *shlex.split(command)[1:]]
            offline = {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": tmp_path, "PIP_CONFIG_FILE": "/dev/null"}
            subprocess.run(pip, env=offline, check=True, capture_output=True)
        return examine_runtime([packages])

    mixed = run("pip install onnxruntime-gpu onnxruntime")
    [swap] = re.findall("`(.*)`", mixed.text)
    assert mixed.level == "problem" and swap in (ROOT / "docs/deploying.md").read_text()

    # Removing only one takes the other's files with it.
    assert "files are missing" in run("pip uninstall -y onnxruntime").text

    assert run(swap).text == "onnxruntime-gpu 1.0"
    assert next(home.rglob("onnxruntime/__init__.py")).read_text() == "# onnxruntime-gpu"
