"""Work on many byte ranges of one buffer, with no Python object per range once there are many."""

from typing import Any

import numpy as np

from burnish.kernels.jit import Loop, worth_compiling
from burnish.pipeline.io.wire.fields import Ints, text

_WORTH_COPYING_BYTES = 2**22
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


def offsets(counts: Any) -> Ints:
    """Where each run starts, and the last one ends, when runs of these lengths lie end to end."""
    result = np.zeros(len(counts) + 1, np.int32)
    np.add.accumulate(counts, out=result[1:])
    return result


def slices(data: memoryview | bytes | str, starts: Ints, ends: Ints) -> list[Any]:
    return [data[start:end] for start, end in zip(starts.tolist(), ends.tolist(), strict=True)]


def _contents(data: memoryview, starts: Ints, ends: Ints) -> list[bytes | memoryview]:
    """Short spans are far cheaper to copy out of the buffer under a view than to make views of."""
    buffer: Any = data.obj
    firsts, lasts = starts.tolist(), ends.tolist()
    if len(buffer) != len(data) or sum(lasts) - sum(firsts) > _WORTH_COPYING_BYTES:
        buffer = data
    return [buffer[start:end] for start, end in zip(firsts, lasts, strict=True)]


def texts(data: memoryview, starts: Ints, ends: Ints) -> list[str]:
    if not len(starts):
        return []
    joined, bounds = join(data, starts, ends), offsets(ends - starts)
    if joined.isascii():
        return slices(joined.decode(), bounds[:-1], bounds[1:])
    return [*map(text, slices(joined, bounds[:-1], bounds[1:]))]


def _number_spans(data: Any, starts: Any, ends: Any, slots: Any, ids: Any, firsts: Any) -> int:
    """Open addressing; a slot holds the upper half of a hash and an id plus one."""
    half, mask = np.uint64(32), np.uint64(len(slots) - 1)
    count = 0
    for span in range(len(starts)):
        content = data[starts[span] : ends[span]]
        digest = np.uint64(len(content))
        for byte in content:
            digest = digest * np.uint64(257) + np.uint64(byte)
        digest = (digest ^ (digest >> half)) * _HASH_MULTIPLIER >> half
        slot = digest & mask
        while slots[slot] != 0:
            if slots[slot] >> half == digest:
                first = firsts[np.int64(slots[slot] & np.uint64(0xFFFFFFFF)) - 1]
                other = data[starts[first] : ends[first]]
                differences = len(other) - len(content)
                if differences == 0:
                    for index in range(len(content)):
                        differences |= content[index] ^ other[index]
                if differences == 0:
                    ids[span] = ids[first]
                    break
            slot = (slot + np.uint64(1)) & mask
        else:
            ids[span], firsts[count] = count, span
            count += 1
            slots[slot] = digest << half | np.uint64(count)
    return count


_NUMBER_SPANS = Loop(_number_spans)


def number(data: memoryview, starts: Ints, ends: Ints) -> tuple[Ints, Ints]:
    """Give equal contents equal ids, counting up from 0; also return each id's first span."""
    if not worth_compiling(len(starts) // 2):
        first_of: dict[memoryview | bytes, int] = {}
        contents = enumerate(_contents(data, starts, ends))
        first = np.array([first_of.setdefault(content, span) for span, content in contents], np.int32)
        firsts = np.fromiter(first_of.values(), np.int32)
        return firsts.searchsorted(first).astype(np.int32), firsts
    slots = np.zeros(1 << (len(starts) * 5 // 4).bit_length(), np.uint64)
    ids, firsts = np.empty_like(starts), np.empty_like(starts)
    count = _NUMBER_SPANS.compiled(np.frombuffer(data, np.uint8), starts, ends, slots, ids, firsts)
    return ids, firsts[:count]


def _copy_spans(data: Any, starts: Any, ends: Any, joined: Any) -> None:
    at = 0
    for span in range(len(starts)):
        content = data[starts[span] : ends[span]]
        target = joined[at : at + len(content)]
        for index in range(len(content)):
            target[index] = content[index]
        at += len(content)


_COPY_SPANS = Loop(_copy_spans)


def join(data: memoryview, starts: Ints, ends: Ints) -> bytes:
    """The spans' contents, end to end."""
    if not worth_compiling(len(starts) // 4):
        return b"".join(_contents(data, starts, ends))
    joined = np.empty(int((ends - starts).sum()), np.uint8)
    _COPY_SPANS.compiled(np.frombuffer(data, np.uint8), starts, ends, joined)
    return joined.tobytes()
