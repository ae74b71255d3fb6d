"""Typed pointers: `p + n`, `p[i]`, and `matrix[row]`. Offsets are 64-bit, and unchecked."""

import operator
from typing import Any

from llvmlite import ir
from numba.core import types
from numba.extending import models, register_model

from hotshoe_cpu.simd.build import ARCHITECTURE, ELEMENTS
from hotshoe_cpu.simd.emit import F32, I8, I16, I32, I64, Emitter, call, call_target, primitive

# As scalars, narrow floats are only ever copied.
_SCALARS = {
    "bfloat16": (types.uint16, I16),
    "float16": (types.uint16, I16),
    "float32": (types.float32, F32),
    "float8": (types.uint8, I8),
    "int8": (types.int8, I8),
    "int32": (types.int32, I32),
    "int64": (types.int64, I64),
    "uint8": (types.uint8, I8),
    "uint16": (types.uint16, I16),
    "uint32": (types.uint32, I32),
}


class _Addressing(types.Type):
    def __init__(self, element: str) -> None:
        self.element = ELEMENTS.get(element, element)
        self.scalar, self.llvm_scalar = _SCALARS[self.element]
        super().__init__(f"{type(self).__name__}({self.element})")


class PointerType(_Addressing):
    pass


class MatrixType(_Addressing):
    """A pointer, and the elements from one row to the next."""


register_model(PointerType)(
    lambda manager, kind: models.PrimitiveModel(manager, kind, kind.llvm_scalar.as_pointer())
)
register_model(MatrixType)(
    lambda manager, kind: models.PrimitiveModel(
        manager, kind, ir.LiteralStructType([kind.llvm_scalar.as_pointer(), I64])
    )
)

_OFFSET = (PointerType, types.Integer)


def _offset(e: Emitter, pointer: Any, index: Any) -> Any:
    return e.builder.gep(pointer, [e.cast(1, index, types.int64)])


for _add in operator.add, operator.iadd:
    primitive(lambda pointer, index: pointer, of=_add, on=_OFFSET)(_offset)


@primitive(lambda pointer, index: pointer.scalar, of=operator.getitem, on=_OFFSET)
def _read(e: Emitter, pointer: Any, index: Any) -> Any:
    return e.builder.load(_offset(e, pointer, index), align=1)


@primitive(
    lambda pointer, index, value: types.none, of=operator.setitem, on=(*_OFFSET, types.Number)
)
def _write(e: Emitter, pointer: Any, index: Any, value: Any) -> None:
    e.builder.store(e.cast(2, value, e.types[0].scalar), _offset(e, pointer, index), align=1)


@primitive(
    lambda matrix, row: PointerType(matrix.element),
    of=operator.getitem,
    on=(MatrixType, types.Integer),
)
def _row(e: Emitter, matrix: Any, row: Any) -> Any:
    start, stride = (e.builder.extract_value(matrix, field) for field in range(2))
    return e.builder.gep(start, [e.builder.mul(e.cast(1, row, types.int64), stride)])


def _reinterpret(element: str) -> Any:
    """A function from any pointer, or from an address, to a pointer to `element`."""

    @primitive(lambda pointer: PointerType(element))
    def reinterpret(e: Emitter, pointer: Any) -> Any:
        convert = e.builder.inttoptr if pointer.type == I64 else e.builder.bitcast
        return convert(pointer, e.result)

    return reinterpret


as_bytes, as_floats, as_longs = map(_reinterpret, ("uint8", "float32", "int64"))
as_ints, as_uint32, as_words = map(_reinterpret, ("int32", "uint32", "word"))
as_stored, as_operands = map(_reinterpret, ("stored", "operand"))
as_scales, as_multipliers = map(_reinterpret, ("scale", "multiplier"))


@primitive(lambda pointer: types.int64)
def address_of(e: Emitter, pointer: Any) -> Any:
    """0 for a null pointer."""
    return e.builder.ptrtoint(pointer, I64)


def _prefetch(to_write: bool = False, locality: int = 3) -> Any:
    """A function that starts to fetch a cache line. Any address is safe."""

    @primitive(lambda pointer: types.none)
    def fetch(e: Emitter, pointer: Any) -> None:
        line = e.builder.bitcast(pointer, I8.as_pointer())
        hints = I32(int(to_write)), I32(locality), I32(1)
        call(e.builder, "llvm.prefetch.p0", ir.VoidType(), line, *hints)

    return fetch


prefetch = _prefetch()
prefetch_to_write = _prefetch(to_write=True)
"""Takes the line from other cores too, which spares the write a second round trip."""
prefetch_far = _prefetch(locality=2)
"""From memory, into the second cache only, which can wait for more lines at once than the first."""


@primitive(lambda pointer: types.int64)
def atomic_load(e: Emitter, pointer: Any) -> Any:
    return e.builder.load_atomic(pointer, "acquire", 8)


@primitive(lambda pointer, value: types.none)
def atomic_store(e: Emitter, pointer: Any, value: Any) -> None:
    e.builder.store_atomic(e.cast(1, value, types.int64), pointer, "release", 8)


@primitive(lambda pointer: types.int64)
def atomic_decrement(e: Emitter, pointer: Any) -> Any:
    """Returns the value before."""
    return e.builder.atomic_rmw("sub", pointer, I64(1), "acq_rel")


@primitive(lambda: types.none)
def pause(e: Emitter) -> None:
    """Tell the processor that this is a spin loop."""
    if ARCHITECTURE == "x86_64":
        call_target(e.builder, "llvm.x86.sse2.pause", ir.VoidType())
    elif ARCHITECTURE == "aarch64":
        call_target(e.builder, "llvm.aarch64.isb", ir.VoidType(), I32(15))


@primitive(lambda: types.none)
def yield_core(e: Emitter) -> None:
    call(e.builder, "sched_yield", I32)


@primitive(lambda address, a, b, c, d: types.none)
def call_address(e: Emitter, address: Any, *integers: Any) -> None:
    """Call a C function of four 64-bit integers."""
    kind = ir.FunctionType(ir.VoidType(), [I64] * len(integers))
    e.builder.call(e.builder.inttoptr(address, kind.as_pointer()), integers)
