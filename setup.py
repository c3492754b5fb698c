"""Installs the three top-level layers under the one name `burnish`. All else is in pyproject.toml.

The links in src/burnish serve mypy and editors only, since a zip or a Windows checkout has none.
"""

from pathlib import Path

from setuptools import setup

FOLDERS = {
    "burnish": "src/burnish",
    "burnish.cli": "src/burnish/cli",
    **{
        ".".join(["burnish", *marker.parent.parts]): marker.parent.as_posix()
        for layer in ("kernels", "pipeline", "workers")
        for marker in sorted(Path(layer).rglob("__init__.py"))
    },
}

setup(packages=list(FOLDERS), package_dir=FOLDERS)
