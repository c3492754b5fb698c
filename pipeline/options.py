"""The conversion options, defined once for the commands, Python, job records and reports."""

import os
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from burnish.pipeline.errors import OptionError
from burnish.pipeline.spelling import suggestion

Order = Literal["keep", "bfs", "dfs"]
Device = Literal["auto", "cpu", "cuda"]

Size = Annotated[int, Field(ge=0, lt=2**63)]
Tolerance = Annotated[float, Field(ge=0, allow_inf_nan=False)]

_LISTS = ("outputs", "skip", "only", "enable")


class Options(BaseModel):
    """How to convert a model. The descriptions are the commands' help texts."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    verify: bool = Field(default=True, description="Compare the result with the original in onnxruntime.")
    verify_inputs: str | None = Field(default=None, description="An .npz file of inputs to verify with.")
    require_verified: bool = Field(default=False, description="Fail a model that cannot be verified.")
    rtol: Tolerance | None = Field(default=None, description="Relative tolerance of the verification.")
    atol: Tolerance | None = Field(default=None, description="Absolute tolerance of the verification.")
    input_shapes: dict[str, tuple[Size, ...]] = Field(default={}, description="Pin an input's shape.")
    dims: dict[str, Size] = Field(default={}, description="Pin a named dimension.")
    opset: int | None = Field(default=None, ge=1, description="Convert to this version of the operator set.")
    fp16: bool = Field(default=False, description="Compute in float16; inputs and outputs keep their types.")
    outputs: tuple[str, ...] = Field(default=(), description="Keep only what these values need.")
    freeze_initializers: bool = Field(
        default=False, description="Treat weights that are also listed as inputs as constants."
    )
    order: Order = Field(default="keep", description="The order in which nodes are written.")
    skip: tuple[str, ...] = Field(default=(), description="Leave this pass out.")
    only: tuple[str, ...] = Field(default=(), description="Run no passes but this one.")
    enable: tuple[str, ...] = Field(default=(), description="Also run this opt-in pass.")
    external_data: bool = Field(default=False, description="Write the weights to a side file.")
    explain: bool = Field(default=False, description="Say what each rewrite did and why.")

    @property
    def pins_sizes(self) -> bool:
        return bool(self.input_shapes or self.dims)

    @property
    def asks_for_a_change(self) -> bool:
        """Whether the result differs from the source even if no pass applies."""
        return bool(self.pins_sizes or self.opset or self.fp16 or self.outputs or self.freeze_initializers)


def checked_options(given: dict[str, Any]) -> Options:
    """The options that a Python caller gave as keyword arguments."""
    if name := min(given.keys() - Options.model_fields.keys(), default=None):
        raise OptionError(f"there is no option {name!r}{suggestion(name, Options.model_fields)}")
    if isinstance(given.get("verify_inputs"), os.PathLike):
        given = given | {"verify_inputs": os.fspath(given["verify_inputs"])}
    given = given | {name: (given[name],) for name in _LISTS if isinstance(given.get(name), str)}
    try:
        options = Options(**given)
    except ValidationError as error:
        problem = error.errors()[0]
        raise OptionError(f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}") from None
    if not options.verify and (options.require_verified or options.verify_inputs):
        raise OptionError("require_verified and verify_inputs need verify=True")
    return options
