"""A batch as it is checked before anything is queued."""

import secrets
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import UTC, datetime

from burnish.pipeline.errors import BadInputError, OptionError
from burnish.pipeline.options import Options
from burnish.workers.records import BatchRecord, Kind
from burnish.workers.storage.locating import locate
from burnish.workers.submit.sources import Reference, Source, list_sources

_MEANINGFUL_WHEN_SORTING = {"order", "verify", "explain"}


@dataclass(frozen=True)
class Plan:
    batch: BatchRecord
    sources: list[Source]


def make_plan(
    references: Iterable[Reference],
    out: Reference,
    options: Options,
    *,
    sort_only: bool = False,
    force: bool = False,
    priority: bool = False,
) -> Plan:
    kind: Kind = "sort" if sort_only else "convert"
    if sort_only:
        options = _for_sorting(options)
    if options.skip or options.only or options.enable:
        from burnish.pipeline.passes.catalog import select_passes

        select_passes(options)
    if options.verify_inputs:
        inputs = locate(options.verify_inputs[0])
        if inputs.size() is None:
            raise BadInputError(f"--verify-inputs {inputs}: no such file")
        options = options.model_copy(update={"verify_inputs": (str(inputs),)})

    destination = locate(out)
    destination.check_as_destination()
    sources = list_sources(references, destination, kind)
    created = datetime.now(UTC)
    batch = BatchRecord(
        id=f"{created:%Y%m%d-%H%M%S}-{secrets.token_hex(3)}",
        kind=kind,
        destination=str(destination),
        options=options,
        force=force,
        urgent=priority,
        created=created,
    )
    return Plan(batch, sources)


def _for_sorting(options: Options) -> Options:
    if idle := options.model_dump(exclude_defaults=True).keys() - _MEANINGFUL_WHEN_SORTING:
        names = ", ".join(sorted(idle))
        raise OptionError(f"--sort-only changes nothing but the order, so it cannot take {names}")
    return Options(order=options.order)
