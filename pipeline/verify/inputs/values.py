"""Seeded values for a model's inputs."""

import math
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from burnish.pipeline.verify.inputs.ports import Port
from burnish.pipeline.verify.inputs.sizes import Layout
from burnish.pipeline.verify.runtime import Values

_MOST_ELEMENTS = 2**27
_WORDS = ("the", "a", "model", "Graph", "is good", "not very fast", "1", "42")
_SAMPLE_RATE = 16000
_MASK = r"mask"
_FACTOR = r"scale|speed|temperature|ratio|sigma|std|var(iance)?$|rate|eps|thresh|prob"


class Style(Enum):
    """From the values that show the most to those that run on the most models."""

    VARIED = auto()
    FAINT = auto()
    """As varied, but with floats a tenth as large."""
    SMALL = auto()
    """Floats between 0 and 1, integers 0 and 1, and nothing masked or absent."""
    ONES = auto()
    ZEROS = auto()

    @property
    def varied(self) -> bool:
        return self in (Style.VARIED, Style.FAINT)


class CannotGenerateError(Exception):
    """No values are made for these inputs."""


def generate(
    ports: list[Port], layout: Layout, style: Style, setting: int, seed: tuple[int, ...] = ()
) -> Values:
    elements = sum(math.prod(shape) for shape in layout.shapes.values())
    if elements > _MOST_ELEMENTS:
        raise CannotGenerateError(
            f"they would have {elements:,} elements, and the limit is {_MOST_ELEMENTS:,}"
        )
    random = np.random.default_rng([setting, style.value, *seed])
    return {port.name: _Maker(port, layout, style, setting, random).value(port.type) for port in ports}


@dataclass(frozen=True)
class _Maker:
    port: Port
    layout: Layout
    style: Style
    setting: int
    random: np.random.Generator

    def value(self, declared: onnx.TypeProto) -> Any:
        match declared.WhichOneof("value"):
            case "tensor_type":
                return self._tensor(declared.tensor_type.elem_type, self.layout.shapes[self.port.name])
            case "sequence_type":
                return [self.value(declared.sequence_type.elem_type) for _ in range(3 - self.setting)]
            case "optional_type":
                absent = self.setting == 1 and self.style.varied
                return None if absent else self.value(declared.optional_type.elem_type)
            case "map_type":
                words = self.port.words or _WORDS
                keys = words if declared.map_type.key_type == onnx.TensorProto.STRING else range(len(words))
                entries = self._tensor(declared.map_type.value_type.tensor_type.elem_type, (len(keys),))
                return dict(zip(keys, entries.tolist(), strict=True))
        raise CannotGenerateError(f"input {self.port.name!r} is sparse or has no type")

    def _tensor(self, element_type: int, shape: tuple[int, ...]) -> NDArray[Any]:
        if element_type not in onnx.helper.get_all_tensor_dtypes():
            raise CannotGenerateError(f"input {self.port.name!r} has no known element type")
        dtype = onnx.helper.tensor_dtype_to_np_dtype(element_type)
        values: Any
        if element_type == onnx.TensorProto.STRING:
            values = self.random.choice(self.port.words or _WORDS, shape)
        elif self.style in (Style.ONES, Style.ZEROS):
            values = self.style == Style.ONES
        elif self.port.named(_MASK) and shape:
            values = self._mask(shape)
        elif element_type == onnx.TensorProto.BOOL:
            values = self._flags(shape)
        elif "int" in dtype.name:
            values = self._integers(dtype, shape)
        else:
            values = self._floats(shape)
        return np.broadcast_to(values, shape).astype(dtype, order="C")

    def _mask(self, shape: tuple[int, ...]) -> Any:
        """The last row is padded, so that ignoring the mask shows; no row is all padding."""
        mask = np.ones(shape, np.int8)
        if self.style.varied and mask.size and shape[-1] > 1:
            mask.reshape(-1, shape[-1])[-1, -max(shape[-1] // 3, 1) :] = 0
        return mask

    def _flags(self, shape: tuple[int, ...]) -> Any:
        if math.prod(shape) == 1:
            # Each setting takes another branch.
            return (self.setting == 0) == self.style.varied
        return self.random.random(shape) < 0.7

    def _integers(self, dtype: np.dtype[Any], shape: tuple[int, ...]) -> Any:
        port, layout = self.port, self.layout
        if port.operand == ("Reshape", 1) and len(shape) == 1:
            return np.where(np.arange(shape[0]) == shape[0] - 1, -1, 1)
        if port.named(r"position|pos_ids") and shape:
            positions = np.arange(shape[-1]) + layout.past
            return positions % port.rows if port.rows else positions
        if port.named(r"(^|_)sr$|sampl\w*_rate"):
            return _SAMPLE_RATE
        if port.named(r"len(gth)?s?($|_)") and not port.rows:
            return self._length()
        if self.style == Style.SMALL:
            return self.random.integers(0, min(port.rows or 2, 2), shape)
        if port.rows:
            return self.random.integers(0, port.rows, shape)
        if port.named(r"type|segment"):
            return self.random.integers(0, 2, shape)
        if math.prod(shape) == 1:
            return 3 - self.setting
        if dtype.itemsize == 1:
            return self.random.integers(0, 256, shape, np.uint8)
        return self.random.integers(1, 10, shape)

    def _length(self) -> int:
        total = self.layout.past + self.layout.length
        if self.port.named("seqlens_k"):
            return total - 1
        if self.port.named("total"):
            return total
        return self.layout.past if self.port.named("past") else self.layout.length

    def _floats(self, shape: tuple[int, ...]) -> Any:
        if self.port.operand in (("Resize", 2), ("Upsample", 1)) and len(shape) == 1:
            return np.where(np.arange(shape[0]) < 2, 1, 2 + self.setting)
        if self.port.named(_FACTOR):
            return self.random.uniform(0.5, 1, shape)
        if self.style == Style.SMALL:
            return 0.1 + 0.8 * self.random.random(shape, np.float32)
        return self.random.standard_normal(shape, np.float32) * (0.1 if self.style == Style.FAINT else 1)
