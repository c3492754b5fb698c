"""Numba, set up for `jit.Loop`. Importing this module loads it."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numba
from llvmlite import ir
from numba.core import caching, cgutils
from numba.extending import intrinsic, overload, register_jitable

from burnish.kernels import jit


def compile_with_cache(function: Callable[..., Any], helpers: Iterable[Callable[..., Any]]) -> Any:
    for helper in helpers:
        register_jitable(helper)
    dispatcher: Any = numba.njit(nogil=True)(function)
    # Numba raises when it finds no folder to cache in. Each process then compiles for itself.
    with suppress(RuntimeError):
        dispatcher._cache = _Cache(function)  # type: ignore[no-untyped-call]
    return dispatcher


class _GivenFolder(caching.UserProvidedCacheLocator):
    """NUMBA_CACHE_DIR even if it is read-only, as a container's precompiled cache is."""

    def ensure_cache_path(self) -> None:
        folder = self.get_cache_path()  # type: ignore[no-untyped-call]
        Path(folder).mkdir(parents=True, exist_ok=True)


class _Cache(caching.FunctionCache):
    """As `cache=True`, except that a cache which cannot be written does not fail the call."""

    class _Storage(caching.CompileResultCacheImpl):
        _locator_classes = [_GivenFolder, *caching.CacheImpl._locator_classes]  # noqa: RUF012

    _impl_class = _Storage

    def save_overload(self, sig: Any, data: Any) -> None:
        with suppress(OSError):
            super().save_overload(sig, data)  # type: ignore[no-untyped-call]


def _prefetch_instruction(_typing_context: Any, array: Any, index: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        data = context.make_array(array)(context, builder, arguments[0]).data
        offset = context.cast(builder, arguments[1], index, numba.intp)
        address = builder.bitcast(builder.gep(data, [offset]), cgutils.voidptr_t)
        word = ir.IntType(32)
        prototype = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, word, word, word])
        function = cgutils.get_or_insert_function(builder.module, prototype, "llvm.prefetch.p0")
        for_reading, into_every_cache, as_data = word(0), word(3), word(1)
        builder.call(function, [address, for_reading, into_every_cache, as_data])
        return context.get_dummy_value()

    return numba.void(array, index), generate


_prefetch: Any = intrinsic(_prefetch_instruction)
overload(jit.prefetch)(lambda array, index: lambda array, index: _prefetch(array, index))
overload(jit.unsigned)(lambda index: lambda index: numba.uint32(index))
