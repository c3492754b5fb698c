"""Writes the tables of docs/passes.md from the rules: `make docs`."""

from importlib import import_module

from burnish.pipeline.passes.catalog import FAMILIES, passes_of
from tests.tools import ROOT

PAGE = ROOT / "docs/passes.md"
MARK = "<!-- `make docs` writes all that follows. -->\n"


def row(each):
    text = " ".join(each.documentation.split())
    return f"| `{each.name}` | {text}{' Opt-in.' if each.opt_in else ''} |\n"


def section(family):
    subject = import_module(f"burnish.pipeline.rules.{family}").__doc__
    heading = f"\n### {family.replace('_', ' ').capitalize()}\n\n{subject}\n\n"
    return heading + "| Pass | What it does |\n| --- | --- |\n" + "".join(map(row, passes_of(family)))


def current_text():
    prose, _ = PAGE.read_text(encoding="utf-8").split(MARK)
    return prose + MARK + "".join(map(section, FAMILIES))


if __name__ == "__main__":
    PAGE.write_text(current_text(), encoding="utf-8")
