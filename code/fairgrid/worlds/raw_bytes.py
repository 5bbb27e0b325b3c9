"""Unchecked, unaligned access to C-contiguous arrays from compiled code. Offsets count bytes."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

_WORD = ir.IntType(64)


def _emit_address(context: Any, builder: Any, array_type: Any, array: Any, offset: Any) -> Any:
    data = context.make_array(array_type)(context, builder, array).data
    return builder.gep(builder.bitcast(data, cgutils.voidptr_t), [offset])


@intrinsic
def load_word(typing_context: Any, array: Any, offset: Any) -> Any:
    """Load the little-endian 64-bit integer at `offset`."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        address = _emit_address(context, builder, array, *values)
        return builder.load(builder.bitcast(address, _WORD.as_pointer()), align=1)

    return types.int64(array, types.intp), emit


@intrinsic
def store_word(typing_context: Any, array: Any, offset: Any, word: Any) -> Any:
    """Store `word` as a little-endian 64-bit integer at `offset`."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        address = _emit_address(context, builder, array, *values[:2])
        builder.store(values[2], builder.bitcast(address, _WORD.as_pointer()), align=1)

    return types.void(array, types.intp, types.int64), emit


@intrinsic
def reverse_bytes(typing_context: Any, word: Any) -> Any:
    """Reverse the byte order of the 64-bit integer `word`."""
    return types.int64(types.int64), lambda context, builder, signature, values: builder.bswap(values[0])


@intrinsic
def copy_bytes(
    typing_context: Any, target: Any, target_offset: Any, source: Any, source_offset: Any, byte_count: Any
) -> Any:
    """Copy `byte_count` bytes between two non-overlapping ranges (memcpy)."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        target_address = _emit_address(context, builder, target, *values[:2])
        source_address = _emit_address(context, builder, source, *values[2:4])
        cgutils.raw_memcpy(builder, target_address, source_address, values[4], 1)

    return types.void(target, types.intp, source, types.intp, types.intp), emit
