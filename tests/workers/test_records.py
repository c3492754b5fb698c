"""The ledger stores its records without the fields that are None."""

from types import NoneType
from typing import get_args

import pytest
from pydantic import BaseModel

from burnish.workers.records import JobRecord, Outcome


def fields_within(annotation):
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        for name, field in annotation.model_fields.items():
            yield f"{annotation.__name__}.{name}", field
            yield from fields_within(field.annotation)
    for part in get_args(annotation):
        yield from fields_within(part)


@pytest.mark.parametrize("record", [JobRecord, Outcome])
def test_a_field_that_was_left_out_is_read_as_none(record):
    defaults = {
        name: field.default for name, field in fields_within(record) if NoneType in get_args(field.annotation)
    }
    assert defaults
    assert defaults == dict.fromkeys(defaults)
