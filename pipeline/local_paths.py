"""Keeps this machine's paths out of what gets published."""

import os
import re
from collections.abc import Mapping
from types import MappingProxyType

_FOLDERS = re.compile(r"""(?<![\w./:-])(/[^/\s'"]+)/(?:[^/\n'":]*[^/\s'":]/)*""")


def without_local_paths(text: str, folders: Mapping[str, str] = MappingProxyType({})) -> str:
    """Each of `folders` is replaced by its label, and any other absolute path keeps only its last name."""
    for folder in sorted(folders, key=len, reverse=True):
        if folder.startswith("/") and folder != "/":
            label = folders[folder]
            start = rf"(?<![\w./-]){re.escape(folder)}"
            text = re.sub(start + "/", _literal(label and f"{label}/"), text)
            text = re.sub(start + r"(?![\w.-])", _literal(label or "."), text)
    # Exporters name nodes like paths, as in /encoder/layer.0/Add, but there is no such folder.
    return _FOLDERS.sub(lambda found: "" if os.path.isdir(found[1]) else found[0], text)  # noqa: PTH112


def _literal(replacement: str) -> str:
    return replacement.replace("\\", r"\\")
