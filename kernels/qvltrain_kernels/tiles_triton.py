"""Reads and writes tiles of matrices: through the tensor copy engine where that suits them, else through pointers."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.ragged_tma import create_ragged_descriptor, load_ragged, to_ragged_indices
from triton.tools.tensor_descriptor import TensorDescriptor

from qvltrain_kernels.dispatch import is_hopper


def takes_hopper_tiles(device: torch.device) -> bool:
    """The interpreter stands in for that card."""
    return device.type != "cuda" or is_hopper(device)


def suits_copy_engine(tensor: Tensor) -> bool:
    """ZeRO packs its weights without gaps, so they may start anywhere."""
    aligned = tensor.data_ptr() % 16 == tensor.shape[-1] * tensor.element_size() % 16 == 0
    return aligned and tensor.numel() > 0 and takes_hopper_tiles(tensor.device)


def tiled(tensor: Tensor, *tile: int) -> Tensor | TensorDescriptor:
    return TensorDescriptor.from_tensor(tensor, list(tile)) if suits_copy_engine(tensor) else tensor


def ragged(tensor: Tensor, *tile: int) -> Tensor | TensorDescriptor:
    """For `read` and `write`, which stop at any row."""
    return create_ragged_descriptor(tensor, tile) if suits_copy_engine(tensor) else tensor


@triton.jit
def _places(
    matrix: tl.tensor, first: int, end: int, column: int,
    WIDTH: tl.constexpr, STRIDE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    row, columns = tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    corner = matrix + tl.cast(first, tl.int64) * STRIDE + column
    return corner + (row * STRIDE + columns), (row < end - first) & (columns < WIDTH - column)


@triton.jit
def read(
    matrix: tl.tensor, first: int, end: int, column: int,
    WIDTH: tl.constexpr, STRIDE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """With zeros from row `end` on, and past the width."""
    if isinstance(matrix, tl.tensor):
        places, inside = _places(matrix, first, end, column, WIDTH, STRIDE, ROWS, COLUMNS)
        values = tl.load(places, inside, other=0.0)
    else:
        values = load_ragged(matrix, first, end - first, [0, column])
    return values


@triton.jit
def write(
    matrix: tl.tensor, first: int, end: int, column: int, values: tl.tensor, WIDTH: tl.constexpr, STRIDE: tl.constexpr
) -> None:
    if isinstance(matrix, tl.tensor):
        places, inside = _places(matrix, first, end, column, WIDTH, STRIDE, values.shape[0], values.shape[1])
        tl.store(places, values, inside)
    else:
        # The interpreter cannot run `store_ragged`.
        outer, inner, row = to_ragged_indices(first, end - first, 0)
        tile = values.to(matrix.dtype).reshape(1, 1, values.shape[0], values.shape[1])
        matrix.store([outer, inner, row, column], tile)


@triton.jit
def pieces_of(tile: tl.tensor, COLUMNS: tl.constexpr) -> tl.tuple:
    """From left to right. A piece at a time needs fewer registers, and less shared memory on its way out."""
    if tile.shape[1] <= COLUMNS:
        pieces = (tile,)
    else:
        left, right = tile.reshape(tile.shape[0], 2, tile.shape[1] // 2).permute(0, 2, 1).split()
        pieces = pieces_of(left, COLUMNS) + pieces_of(right, COLUMNS)
    return pieces
