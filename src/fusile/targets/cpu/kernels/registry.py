"""Which function writes the kernel for which operator."""

from collections.abc import Callable
from typing import TypeVar

from fusile.ir.op import Op

Writer = Callable[..., None]
W = TypeVar("W", bound=Writer)

_WRITERS: dict[type[Op], Writer] = {}


def kernel(*kinds: type[Op]) -> Callable[[W], W]:
    """Registers `write(k, op, result, *operands)`, where `k` is a `Kernel` and the rest are `Tensor`s.

    It must be right for any strides, since layouts change after it is chosen. An `Anchor`'s writer gets an
    `Epilogue` as its result. Several results all come before the operands.
    """

    def register(write: W) -> W:
        _WRITERS.update(dict.fromkeys(kinds, write))
        return write

    return register


def has_writer(op: Op) -> bool:
    return any(kind in _WRITERS for kind in type(op).__mro__)


def writer_for(op: Op) -> Writer:
    return next(_WRITERS[kind] for kind in type(op).__mro__ if kind in _WRITERS)
