"""Every name that a released manual showed still exists. Add to released_names.json, and never remove."""

import inspect
import json
import re
from importlib import import_module
from pathlib import Path

import pytest
import typer

import burnish
from burnish.cli.main import app
from burnish.pipeline.options import Options
from burnish.pipeline.passes.catalog import available_passes

RELEASED = json.loads(Path(__file__).with_name("released_names.json").read_text())


@pytest.mark.parametrize(("module", "names"), RELEASED["python"].items(), ids=RELEASED["python"])
def test_python_names(module, names):
    module = import_module(module)
    assert set(names.split()) <= set(module.__all__)
    assert all(hasattr(module, name) for name in module.__all__)


@pytest.mark.parametrize(("name", "members"), RELEASED["members"].items(), ids=RELEASED["members"])
def test_members(name, members):
    kind = getattr(burnish, name)
    assigned = re.findall(r"self\.(\w+)\b.*=", inspect.getsource(kind))
    assert set(members.split()) <= {*dir(kind), *getattr(kind, "model_fields", ()), *assigned}


@pytest.mark.parametrize(("command", "flags"), RELEASED["commands"].items(), ids=RELEASED["commands"])
def test_flags(command, flags):
    parameters = typer.main.get_command(app).commands[command].params
    assert set(flags.split()) <= {flag for each in parameters for flag in each.opts + each.secondary_opts}


def test_options_and_passes():
    assert set(RELEASED["options"].split()) <= set(Options.model_fields)
    assert set(RELEASED["passes"].split()) <= {each.name for each in available_passes()}
