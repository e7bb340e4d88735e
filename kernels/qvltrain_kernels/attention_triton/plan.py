"""What a kernel is compiled for, and how its tiles lie in memory.

A tile is a pair: its main columns, and the rest. So a head of 72 or 80 takes 64 + 16 columns rather than 128.
"""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

ROWS = gl.constexpr(64)  # of a warpgroup's matmuls
REST = gl.constexpr(16)
FAR = gl.constexpr(2**30)  # the row at which a descriptor sees every segment end
LOG2_E = 1.4426950408889634


class Tiling(NamedTuple):
    warpgroups: int
    streamed: int  # tokens in a tile of the ring; ROWS in the backward pass
    ring: int  # tiles
    slots: int = 2  # blocks whose held tiles fit at once
    by_gradient: bool = False  # Two warpgroups hold the same keys, one for the keys' gradient and one for the values'.
    overlapped: bool = True  # A warpgroup's sum over values runs beside its own arithmetic, which takes registers.


@dataclass(frozen=True)
class Plan:
    """A shape and its `Tiling`."""

    dim: int
    heads: int  # of the side that is held
    group: int  # query heads for each key head
    causal: bool
    warpgroups: int
    streamed: int
    ring: int
    slots: int
    by_gradient: bool
    overlapped: bool

    @property
    def main(self) -> int:
        return self.dim // 32 * 32

    @property
    def parts(self) -> int:
        return 1 + (self.dim > self.main)

    @property
    def token_bytes(self) -> int:
        return 2 * (self.main + (self.parts - 1) * REST.value)

    @property
    def stack(self) -> int:
        """How many tiles of one tensor make a block."""
        return 1 if self.by_gradient else self.warpgroups

    @property
    def held(self) -> int:
        return self.stack * ROWS.value

    @property
    def scale(self) -> float:
        """From a score to the base-2 logarithm of its weight."""
        return self.dim**-0.5 * LOG2_E

    @property
    def registers(self) -> int:
        """For each thread at launch. The loader then hands most of its share to the others."""
        return 512 // (self.warpgroups + 1) // 8 * 8

    def descriptors(self, tensor: Tensor, rows: int) -> tuple[Any, Any]:
        """For a tile's two parts. They read zeros past the head and past any segment.

        The latter is the trick of `triton.tools.ragged_tma`: two more dimensions move a segment's end to the tensor's.
        """
        shape, stride = [0x7FFF0000, 0x7FFF0000, tensor.shape[1], FAR.value, self.dim], tensor.stride(0)
        strides = [2**34 - stride, stride, self.dim, stride, 1]
        main = TensorDescriptor(tensor, shape, strides, *_box(rows, self.main))
        return main, TensorDescriptor(tensor, shape, strides, *_box(rows, REST.value)) if self.parts == 2 else 0


@functools.cache
def _box(rows: int, columns: int) -> tuple[list[int], Any]:
    return [1, 1, 1, rows, columns], tile_layout(columns, 5)


@gluon.constexpr_function
def tile_layout(columns: int, rank: int = 2) -> Any:
    return gl.NVMMASharedLayout(min(128, 2 * columns), 16, rank)


@gluon.constexpr_function
def product_layout(columns: int) -> Any:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 16])


@gluon.constexpr_function
def operand_layout(columns: int) -> Any:
    """Of the left operand of a product with that many columns."""
    return gl.DotOperandLayout(0, product_layout(columns), 2)


@gluon.constexpr_function
def copy_layout(columns: int) -> Any:
    """Sixteen bytes for each thread."""
    lanes = min(8, columns // 8)
    return gl.BlockedLayout([1, 8], [32 // lanes, lanes], [4, 1], [1, 0])
