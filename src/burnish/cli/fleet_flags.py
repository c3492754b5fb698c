"""The arguments that the fleet's commands share."""

from typing import Annotated

import typer

from burnish.cli.flags import flag


def _no_flag(destination: str) -> str:
    """An empty shell variable in `--out $DEST --fp16` would make the next flag a folder."""
    if destination.startswith("-"):
        raise typer.BadParameter(
            f"DEST is missing before {destination!r}; a folder of that name needs ./ in front"
        )
    return destination


Sources = Annotated[
    list[str],
    typer.Argument(
        metavar="SRC...", help="Files, folders, globs, @list.txt, or s3://, gs://, az:// and hf:// addresses."
    ),
]
BatchId = Annotated[str, typer.Argument(metavar="BATCH", help="The id that `burnish submit` printed.")]

OutFlag = Annotated[
    str, flag("--out", "The folder or URL for the results.", metavar="DEST", callback=_no_flag)
]
SortOnlyFlag = Annotated[bool, flag("--sort-only", "Only sort; takes .npz edge lists too.")]
ForceFlag = Annotated[bool, flag("--force", "Convert even where the stored result is up to date.")]
ConfigFlag = Annotated[
    str | None,
    flag("--config", "A TOML file with default options and options for each model.", metavar="FILE"),
]
RootFlag = Annotated[
    str | None, flag("--root", "Name the results by their sources' paths under this folder.", metavar="DIR")
]
DryRunFlag = Annotated[bool, flag("--dry-run", "Say what would be done and why, and change nothing.")]
PruneFlag = Annotated[
    bool, flag("--prune", "Remove the results whose source is gone, and side files that no report names.")
]
PublishFlag = Annotated[
    bool, flag("--publish", "Store folders that Optimum and Transformers.js load as they are.")
]
StagingFlag = Annotated[
    str | None, flag("--staging", "Upload local sources here, and not into the destination.", metavar="URL")
]
RedisFlag = Annotated[
    str | None, flag("--redis-url", "The fleet's address, or BURNISH_REDIS_URL.", metavar="URL")
]
ConcurrencyFlag = Annotated[
    int | None, flag("--concurrency", "Jobs at a time; by default, one for each core.", metavar="N", min=1)
]
TimeLimitFlag = Annotated[
    float | None,
    flag(
        "--time-limit", "Stop a job after this long. In a batch, the default is 6 hours.", metavar="SECONDS"
    ),
]
MemoryLimitFlag = Annotated[
    str | None, flag("--memory-limit", "Stop a job that needs more, such as 8GiB.", metavar="SIZE")
]
