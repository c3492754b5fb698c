"""The programs that tests run beside burnish. `make test` installs those that are missing into .tools/bin."""

import os
import shutil
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


def require(*names):
    """The path of the first of these programs that is installed. Without one: skip, or fail in CI."""
    search_path = os.pathsep.join([str(ROOT / ".tools" / "bin"), os.environ["PATH"]])
    for name in names:
        if found := shutil.which(name, path=search_path):
            return found
    reason = f"{' or '.join(names)} is not installed; see scripts/install-tools"
    if os.environ.get("CI"):
        pytest.fail(reason)
    pytest.skip(reason)
