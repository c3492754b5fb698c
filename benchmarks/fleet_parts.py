"""What the fleet's benchmarks share: the real servers and workers of tests/queued, in a temporary folder."""

import json
import shutil
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path

from tests.queued.fleet import Fleet
from tests.queued.servers import Redis

TOOLS = Path(__file__).parent.parent / ".tools" / "bin"


def program(*names: str) -> str:
    for name in names:
        if found := shutil.which(name, path=TOOLS) or shutil.which(name):
            return found
    sys.exit(f"{' or '.join(names)} is not installed; `make test` installs it")


@contextmanager
def temporary_fleet() -> Iterator[Fleet]:
    with tempfile.TemporaryDirectory(prefix="fleet-") as name:
        redis = Redis(program("redis-server", "valkey-server"), Path(name) / "redis")
        try:
            with closing(Fleet(Path(name), redis)) as fleet:
                yield fleet
        finally:
            redis.kill()


def conclude(figures: Mapping[str, float], checks: Mapping[str, bool], as_json: bool) -> None:
    """Print the figures and the checks, and exit with status 1 if a check is missed."""
    if as_json:
        print(json.dumps({**figures, "checks": checks}, indent=2))
    else:
        for name, figure in figures.items():
            print(f"{figure:>9,}  {name.replace('_', ' ')}")
        for claim, holds in checks.items():
            print(f"{'ok' if holds else 'MISSED':>9}  {claim}")
    sys.exit(not all(checks.values()))
