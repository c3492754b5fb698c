"""The `burnish` command: its subcommands and exit statuses.

Commands import what is slow to load (onnx, Numba, Celery) when they run, so that none pays for another's.
"""

from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from burnish.cli import comparing, converting, diffing, following, hosts, inspecting, submitting, terminal
from burnish.cli.flags import WANTS_JSON
from burnish.cli.interrupts import ending_on_interrupt
from burnish.pipeline.errors import BurnishError, OptionError
from burnish.pipeline.version import VERSION
from burnish.workers.errors import describe

FAILED = 1
WRONG_USAGE = 2


class _Commands(TyperGroup):
    """Answers the failures that users can mend with a message. Typer itself turns Ctrl-C into 130."""

    def invoke(self, ctx: Any) -> Any:
        # A usage error may come before the flag has been parsed.
        ctx.meta[WANTS_JSON] = "--json" in ctx.args
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise  # As in `burnish passes | head`: Typer ends quietly.
        except (BurnishError, OSError) as error:
            message = describe(error) if isinstance(error, OSError) else str(error)
            terminal.error(message)
            _answer_in_json(ctx, message)
            raise typer.Exit(WRONG_USAGE if isinstance(error, OptionError) else FAILED) from error
        except typer.TyperException as error:
            _answer_in_json(ctx, error.format_message())
            raise


def _answer_in_json(ctx: Any, message: str) -> None:
    if ctx.meta[WANTS_JSON]:
        terminal.print_json({"error": message})


app = typer.Typer(
    cls=_Commands,
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)


def _print_version(asked: bool) -> None:
    if asked:
        typer.echo(f"burnish {VERSION}")
        raise typer.Exit


@app.callback()
def burnish(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the release.")
    ] = False,
) -> None:
    """Optimize and quantize ONNX models in bulk, and verify each result against its original."""


_reaching_a_store = ending_on_interrupt()

# `--help` lists the commands in this order; the fleet's come first.
app.command()(_reaching_a_store(submitting.run))
app.command()(_reaching_a_store(submitting.submit))
app.command()(hosts.worker)
app.command()(following.status)
app.command()(_reaching_a_store(following.wait))
app.command()(_reaching_a_store(following.cancel))
app.command()(_reaching_a_store(following.retry))
app.command()(_reaching_a_store(hosts.doctor))
app.command()(converting.optimize)
app.command()(converting.sort)
app.command()(comparing.compare)
app.command()(_reaching_a_store(diffing.diff))
app.command()(inspecting.inspect)
app.command()(inspecting.passes)
