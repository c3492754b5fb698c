"""What `jit.prefetch` and `jit.unsigned` mean in compiled code. Importing this module loads Numba."""

from typing import Any

import numba
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic, overload

from burnish.kernels import jit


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
