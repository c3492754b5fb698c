"""Tables look the same whether they fit the terminal or must be folded."""

import io

import pytest
from rich.console import Console

from burnish.cli import terminal

HEADINGS = ("Model", "Nodes", "Result")
ROWS = [("模型.onnx", 1234567, terminal.text("failed", "red")), ("a\n[b].onnx", "", "ok")]


@pytest.fixture
def printed(monkeypatch):
    def print_on(encoding="utf-8", rows=ROWS, **console):
        file = io.TextIOWrapper(io.BytesIO(), encoding, write_through=True)
        monkeypatch.setattr(terminal, "stdout", Console(file=file, _environ={}, **console))
        terminal.print_table(HEADINGS, rows, right=("Nodes",))
        return file.buffer.getvalue().decode()

    return print_on


def test_a_pipe_gets_aligned_columns_whatever_its_width(printed):
    assert [line.rstrip() for line in printed(width=10).splitlines()] == [
        "Model           Nodes   Result",
        "──────────────────────────────",
        "模型.onnx     1234567   failed",
        "a\\n[b].onnx             ok",
    ]


def test_a_terminal_gets_styles_and_no_line_beyond_its_width(printed):
    assert "\x1b[31mfailed\x1b[0m" in printed(width=30, force_terminal=True)
    lines = printed(width=29, force_terminal=True, color_system=None).splitlines()
    assert len(lines) > 4
    assert max(map(len, lines)) == 29


def test_the_rule_fits_the_encoding(printed):
    assert printed("ascii", rows=[]).splitlines() == ["Model   Nodes   Result", "-" * 22]
