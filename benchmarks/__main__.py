"""Measures burnish beside its peers, and writes the tables and charts of docs/performance.md.

A run with any option but --time-limit and --corpus is an experiment: it prints its tables and saves nothing.
"""

import argparse
import compileall
import os
import sys
import tempfile
import time
import traceback
from pathlib import Path

from benchmarks import hugegraph
from benchmarks.page import PARTS, Page, findings_of, part, record_of, verdict
from benchmarks.processes import time_command
from benchmarks.settings import ROOT, Settings

PAGE = Page(ROOT / "docs" / "performance.md", ROOT / "benchmarks" / "results")


def arguments() -> argparse.Namespace:
    listing = "".join(f"\n  {name:14}{(part(name).__doc__ or '').splitlines()[0]}" for name in PARTS)
    parser = argparse.ArgumentParser(
        "python -m benchmarks",
        description=__doc__,
        epilog=f"parts:{listing}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("parts", nargs="*", metavar="PART", help="by default, all but gpu")
    add("--time-limit", type=float, default=Settings.time_limit, metavar="S", help="for a peer on one model")
    add("--quick", action="store_true", help="tiny sizes, to see that the suite works")
    add("--corpus", type=Path, metavar="FOLDER", help="the models that benchmarks/corpus.py has exported")
    add("--folder", type=Path, help="other models, laid out like tests/models/exported")
    for flag, metavar, text in (
        ("--models", "NAME", "only these models"),
        ("--skip", "PASS", "leave these passes out"),
        ("--enable", "PASS", "also run these opt-in passes"),
    ):
        add(
            flag, type=lambda names: names.split(","), action="extend", default=[], metavar=metavar, help=text
        )
    add("--redraw", action="store_true", help="measure nothing; write the page from the saved figures")
    given = parser.parse_args()
    if unknown := set(given.parts) - set(PARTS):
        parser.error(f"there is no part {min(unknown)!r}; there are {', '.join(PARTS)}")
    return given


def prepare() -> None:
    """Give every process the same start: this environment's commands, compiled code and no stray settings."""
    for name in [*os.environ]:
        if name.startswith("BURNISH_") or name == "PYTHONDONTWRITEBYTECODE":
            del os.environ[name]
    folders = [Path(sys.executable).parent, ROOT / ".tools" / "bin", os.environ["PATH"]]
    os.environ["PATH"] = os.pathsep.join(map(str, folders))
    for package in ("kernels", "pipeline", "workers", "src"):
        compileall.compile_dir(ROOT / package, quiet=2)
    with tempfile.TemporaryDirectory(prefix="burnish-bench-") as scratch:
        # It is large enough for compiled loops, so this leaves them in Numba's cache.
        model = Path(scratch) / "model.onnx"
        hugegraph.write(model, 50_000)
        if failure := time_command(["burnish", "optimize", model, model, "--no-verify"]).failure:
            sys.exit(f"burnish does not run: {failure}")


def run_part(name: str, given: argparse.Namespace) -> None:
    names = {key: tuple(getattr(given, key)) for key in ("models", "skip", "enable")}
    started = time.perf_counter()
    with tempfile.TemporaryDirectory(prefix="burnish-bench-") as scratch:
        settings = Settings(
            Path(scratch), given.time_limit, given.quick, given.folder, corpus=given.corpus, **names
        )
        figures = part(name).measure(settings)
    limit = "" if given.time_limit == Settings.time_limit else f" --time-limit {given.time_limit:g}"
    corpus = " --corpus FOLDER" if given.corpus and getattr(part(name), "USES_CORPUS", False) else ""
    record = record_of(name, figures, f'make bench ARGS="{name}{limit}{corpus}"')
    if not (given.quick or given.folder or any(names.values())):
        PAGE.save(name, record)
        PAGE.write()
    findings = findings_of(name, record)
    print(*findings.blocks, sep="\n\n", end="\n\n")
    for target in () if given.quick or given.models else findings.targets:
        print(f"{verdict(target):>10}  {target.claim}")
    print(f"{name} took {time.perf_counter() - started:.0f} s\n")


def main() -> None:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    given = arguments()
    if given.redraw:
        PAGE.write()
        return
    prepare()
    broken = []
    for name in given.parts or [name for name in PARTS if name != "gpu"]:
        print(f"## {name}\n", flush=True)
        try:
            run_part(name, given)
        except Exception:  # The parts that follow are still worth having.
            traceback.print_exc()
            broken.append(name)
    if broken:
        sys.exit(f"These parts could not be measured: {', '.join(broken)}")


if __name__ == "__main__":
    main()
