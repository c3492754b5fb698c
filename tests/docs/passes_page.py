"""Writes the reference of docs/passes.md from the rules and their test cases: `make docs`."""

from importlib import import_module

from burnish.pipeline.passes.catalog import FAMILIES, passes_of
from tests.pipeline.rules.case_files import read_cases
from tests.tools import ROOT

PAGE = ROOT / "docs/passes.md"
MARK = "<!-- `make docs` writes all that follows. -->\n"


def example(case):
    """The case's own text, which the tests hold to what the pass does."""
    before, _, after = case.text.strip().partition("\n=>\n")
    title = case.title[0].upper() + case.title[1:]
    return f"```text\n# {title}\n{before}\n\n# becomes\n{after}\n```\n"


def entry(each, cases):
    first = next(case for case in cases if case.rule == each.name and case.after is not None)
    opt_in = f" It runs only with `--enable {each.name}`." if each.opt_in else ""
    return f"\n### `{each.name}`\n\n{each.documentation}{opt_in}\n\n{example(first)}"


def section(family, cases):
    subject = import_module(f"burnish.pipeline.rules.{family}").__doc__.strip()
    heading = f"\n## {family.replace('_', ' ').replace('.', ': ').capitalize()}\n\n{subject}\n"
    return heading + "".join(entry(each, cases) for each in passes_of(family))


def current_text():
    prose, _ = PAGE.read_text(encoding="utf-8").split(MARK)
    cases = list(read_cases())
    return prose + MARK + "".join(section(family, cases) for family in FAMILIES)


if __name__ == "__main__":
    PAGE.write_text(current_text(), encoding="utf-8")
