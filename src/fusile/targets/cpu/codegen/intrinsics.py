"""Instructions that only some processors have. Using one that the processor lacks aborts the process."""

from fusile.ir.dtypes import BFLOAT16, INT32, DType
from fusile.targets.cpu.codegen.value import Value, type_name


def call_intrinsic(name: str, result: DType, size: int, *operands: Value) -> Value:
    """One for registers of `size` bytes. Unlike arithmetic, LLVM would not split it to fit wider vectors."""
    first, lanes = operands[0], size // result.itemsize
    if first.lanes * first.dtype.itemsize > size:
        parts = zip(*(x.halves() for x in operands), strict=True)
        low, high = (call_intrinsic(name, result, size, *part) for part in parts)
        return low.shuffle(range(2 * low.lanes), high)
    k = first.function
    return Value(k, k.call(f"llvm.{name}", operands, type_name(result, lanes)), result, lanes)


def as_bfloat16(x: Value) -> Value:
    """Float32, rounded. x86 takes subnormal numbers as zero."""
    k = x.function
    return Value(k, k.emit(f"fptrunc {x} to {type_name(BFLOAT16, x.lanes)}"), BFLOAT16, x.lanes)


def bfloat_pairs(x: Value) -> Value:
    """Each two lanes of float32, rounded to bfloat16, as one int32."""
    return as_bfloat16(x).bitcast(INT32)
