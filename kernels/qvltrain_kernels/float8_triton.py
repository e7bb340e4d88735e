"""torchao's per-tensor FP8 cast in two kernels: the largest magnitude, then both layouts from one read."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor
from torchao.float8.float8_utils import EPS

SEARCH_BLOCK = 16384
TILE_ROWS, TILE_COLUMNS, WARPS = 128, 64, 4
SMALLEST_MAGNITUDE = tl.constexpr(EPS)


@triton.jit
def _float8_magnitude(matrix: tl.tensor, largest: tl.tensor, size: tl.int64, BLOCK: tl.constexpr) -> None:
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(matrix + index, index < size, other=0.0).to(tl.float32)
    # Magnitudes sort like their bits, and among those a NaN wins, so it reaches the scale and is not saturated away.
    tl.atomic_max(largest, tl.max(values.to(tl.int32, bitcast=True) & 0x7FFFFFFF), sem="relaxed")


@triton.jit
def _float8_cast(
    matrix: tl.tensor, largest: tl.tensor, straight: tl.tensor, transposed: tl.tensor, scales: tl.tensor, rows: int,
    WIDTH: tl.constexpr, LIMIT: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    magnitude = tl.load(largest)
    scale = tl.div_rn(LIMIT, tl.where(magnitude < SMALLEST_MAGNITUDE, SMALLEST_MAGNITUDE, magnitude))
    tl.store(scales, scale, tl.program_id(0) == 0)
    tile = tl.program_id(0).to(tl.int64)
    row = tile // tl.cdiv(WIDTH, COLUMNS) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tile % tl.cdiv(WIDTH, COLUMNS) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    mask = (row < rows) & (column < WIDTH)
    # The conversion saturates.
    scaled = tl.load(matrix + row * WIDTH + column, mask).to(tl.float32) * scale
    if straight is not None:
        tl.store(straight + row * WIDTH + column, scaled.to(straight.dtype.element_ty), mask)
    if transposed is not None:
        tl.store(transposed + column * rows + row, scaled.to(transposed.dtype.element_ty), mask)


def largest_magnitude(matrix: Tensor) -> Tensor:
    bits = matrix.new_zeros((), dtype=torch.int32)
    _float8_magnitude[(math.ceil(matrix.numel() / SEARCH_BLOCK),)](
        matrix, bits, matrix.numel(), SEARCH_BLOCK, num_warps=8
    )
    return bits.view(torch.float32)


def cast(
    matrix: Tensor, largest: Tensor, dtype: torch.dtype, by_rows: bool, by_columns: bool
) -> tuple[Tensor | None, Tensor | None, Tensor]:
    (rows, width), scale = matrix.shape, torch.empty_like(largest)
    straight = matrix.new_empty(rows, width, dtype=dtype) if by_rows else None
    transposed = matrix.new_empty(width, rows, dtype=dtype) if by_columns else None
    _float8_cast[(math.ceil(rows / TILE_ROWS) * math.ceil(width / TILE_COLUMNS),)](
        matrix, largest, straight, transposed, scale, rows, width, torch.finfo(dtype).max, TILE_ROWS, TILE_COLUMNS,
        num_warps=WARPS,
    )  # fmt: skip
    return straight, transposed, scale
