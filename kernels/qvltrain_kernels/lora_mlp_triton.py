"""SwiGLU with the thin matmuls of the three adapters around it, in the same pass over memory.

A program keeps a block of columns and takes every n-th block of tokens. Sums over tokens then stay in its registers,
and sums over columns leave it as small partial ones. Its tiles are [columns, tokens], so that the first kind needs no
transposition. "Low" is an adapter's input times its A.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from qvltrain_kernels.dispatch import multiprocessors, power_of_two
from qvltrain_kernels.swiglu_triton import swiglu_gradients, swiglu_of
from qvltrain_kernels.tiles_triton import ragged, read, takes_hopper_tiles, write


class Tiles(NamedTuple):
    columns: int
    tokens: int
    warps: int
    stages: int
    programs: int  # for each multiprocessor


# For Hopper, and for other cards, which may have under 100 KB of shared memory.
FORWARD = {True: Tiles(128, 32, 4, 3, 3), False: Tiles(128, 32, 8, 2, 4)}
BACKWARD = {True: Tiles(128, 32, 4, 3, 2), False: Tiles(128, 32, 8, 2, 4)}


class Adapters(NamedTuple):
    """The matrices that face the wide activations."""

    gate_b: Tensor
    up_b: Tensor
    down_a: Tensor
    scale: float


@triton.jit
def _matrices(
    gate_b: tl.tensor, up_b: tl.tensor, down_a: tl.tensor, column: tl.tensor, rank: tl.tensor,
    WIDTH: tl.constexpr, RANK: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Each as [columns, ranks]."""
    inside = (column < WIDTH) & (rank < RANK)
    return (
        tl.load(gate_b + column * RANK + rank, inside, other=0.0),
        tl.load(up_b + column * RANK + rank, inside, other=0.0),
        tl.load(down_a + rank * WIDTH + column, inside, other=0.0),
    )


@triton.jit
def _adapted(
    wide: tl.tensor, start: int, tokens: int, matrix: tl.tensor, low: tl.tensor, scale: float, WIDTH: tl.constexpr
) -> tl.tensor:
    """This program's tile of `wide`, with an adapter's term."""
    tile = read(wide, start, tokens, tl.program_id(0) * matrix.shape[0], WIDTH, WIDTH, low.shape[0], matrix.shape[0])
    return tl.trans(tile).to(tl.float32) + scale * tl.dot(matrix, tl.trans(low))


@triton.jit(do_not_specialize=["tokens"])
def _lora_swiglu(
    gates: tl.tensor, ups: tl.tensor, outputs: tl.tensor, lows: tl.tensor, down_lows: tl.tensor,
    gate_b: tl.tensor, up_b: tl.tensor, down_a: tl.tensor, scale: float, tokens: int,
    WIDTH: tl.constexpr, RANK: tl.constexpr, RANKS: tl.constexpr, COLUMNS: tl.constexpr, TOKENS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:  # fmt: skip
    first = tl.program_id(0) * COLUMNS
    column, rank = first + tl.arange(0, COLUMNS)[:, None], tl.arange(0, RANKS)[None, :]
    gate_b, up_b, down_a = _matrices(gate_b, up_b, down_a, column, rank, WIDTH, RANK)
    down_lows += tl.program_id(0).to(tl.int64) * tokens * RANK
    for start in tl.range(tl.program_id(1) * TOKENS, tokens, tl.num_programs(1) * TOKENS, num_stages=STAGES):
        token = start + tl.arange(0, TOKENS)[:, None]
        thin, used = token * RANK, (token < tokens) & (rank < RANK)
        gate_low = tl.load(lows + 2 * thin + rank, used, other=0.0)
        up_low = tl.load(lows + 2 * thin + RANK + rank, used, other=0.0)
        gate = _adapted(gates, start, tokens, gate_b, gate_low, scale, WIDTH)
        up = _adapted(ups, start, tokens, up_b, up_low, scale, WIDTH)
        output = tl.trans(swiglu_of(gate, up).to(gate_b.dtype))
        write(outputs, start, tokens, first, output, WIDTH, WIDTH)
        tl.store(down_lows + thin + rank, tl.dot(output, down_a), used)


@triton.jit(do_not_specialize=["tokens"])
def _lora_swiglu_backward(
    grads: tl.tensor, gates: tl.tensor, ups: tl.tensor, gate_grads: tl.tensor, up_grads: tl.tensor,
    down_low_grads: tl.tensor, lows: tl.tensor, low_grads: tl.tensor, sums: tl.tensor,
    gate_b: tl.tensor, up_b: tl.tensor, down_a: tl.tensor, scale: float, tokens: int,
    WIDTH: tl.constexpr, RANK: tl.constexpr, RANKS: tl.constexpr, COLUMNS: tl.constexpr, TOKENS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:  # fmt: skip
    first = tl.program_id(0) * COLUMNS
    column, rank = first + tl.arange(0, COLUMNS)[:, None], tl.arange(0, RANKS)[None, :]
    gate_b, up_b, down_a = _matrices(gate_b, up_b, down_a, column, rank, WIDTH, RANK)
    low_grads += tl.program_id(0).to(tl.int64) * tokens * 2 * RANK
    gate_sum = tl.zeros([COLUMNS, RANKS], tl.float32)
    up_sum, down_sum = gate_sum, gate_sum
    for start in tl.range(tl.program_id(1) * TOKENS, tokens, tl.num_programs(1) * TOKENS, num_stages=STAGES):
        token = start + tl.arange(0, TOKENS)[:, None]
        thin, used = token * RANK, (token < tokens) & (rank < RANK)
        gate_low = tl.load(lows + 2 * thin + rank, used, other=0.0)
        up_low = tl.load(lows + 2 * thin + RANK + rank, used, other=0.0)
        down_low_grad = tl.load(down_low_grads + thin + rank, used, other=0.0)
        gate = _adapted(gates, start, tokens, gate_b, gate_low, scale, WIDTH)
        up = _adapted(ups, start, tokens, up_b, up_low, scale, WIDTH)
        down_sum = tl.dot(swiglu_of(gate, up).to(gate_b.dtype), down_low_grad, down_sum)
        grad = _adapted(grads, start, tokens, down_a, down_low_grad, 1.0, WIDTH)
        of_gate, of_up = swiglu_gradients(grad, gate, up)
        of_gate, of_up = of_gate.to(gate_b.dtype), of_up.to(gate_b.dtype)
        write(gate_grads, start, tokens, first, tl.trans(of_gate), WIDTH, 2 * WIDTH)
        write(up_grads, start, tokens, first, tl.trans(of_up), WIDTH, 2 * WIDTH)
        gate_sum, up_sum = tl.dot(of_gate, gate_low, gate_sum), tl.dot(of_up, up_low, up_sum)
        tl.store(low_grads + 2 * thin + rank, scale * tl.dot(tl.trans(of_gate), gate_b), used)
        tl.store(low_grads + 2 * thin + RANK + rank, scale * tl.dot(tl.trans(of_up), up_b), used)
    sums, inside = sums + tl.program_id(1) * 3 * WIDTH * RANK, (column < WIDTH) & (rank < RANK)
    tl.store(sums + column * RANK + rank, scale * gate_sum, inside)
    tl.store(sums + (WIDTH + column) * RANK + rank, scale * up_sum, inside)
    tl.store(sums + (2 * RANK + rank) * WIDTH + column, down_sum, inside)


def _grid(gate: Tensor, tiles: Tiles) -> tuple[int, int]:
    blocks = math.ceil(gate.shape[1] / tiles.columns)
    return blocks, max(1, tiles.programs * multiprocessors(gate.device) // blocks)


def _launch(
    kernel: triton.JITFunction, tiles: Tiles, wide: Sequence[Tensor], thin: Sequence[Tensor], adapters: Adapters
) -> None:
    (tokens, width), rank = wide[0].shape, len(adapters.down_a)
    described = [ragged(tensor, tiles.tokens, tiles.columns) for tensor in wide]
    sizes = width, rank, max(16, power_of_two(rank)), tiles.columns, tiles.tokens, tiles.stages
    kernel[_grid(wide[0], tiles)](
        *described, *thin, *adapters[:3], float(adapters.scale), tokens, *sizes, num_warps=tiles.warps
    )


def activate(gate: Tensor, up: Tensor, lows: Tensor, adapters: Adapters) -> tuple[Tensor, Tensor]:
    """The activation and its low. `gate` and `up` still lack their adapters, whose `lows` lie side by side."""
    tiles = FORWARD[takes_hopper_tiles(gate.device)]
    output, parts = torch.empty_like(gate), gate.new_empty(_grid(gate, tiles)[0], len(gate), len(adapters.down_a))
    _launch(_lora_swiglu, tiles, (gate, up, output), (lows, parts), adapters)
    return output, parts.sum(0)


def gradients(
    grad: Tensor, down_low_grad: Tensor, gate: Tensor, up: Tensor, lows: Tensor, adapters: Adapters
) -> tuple[Tensor, Tensor, list[Tensor]]:
    """Those of `gate` and `up` side by side, that of `lows`, and for each matrix the terms of its gradient."""
    tiles = BACKWARD[takes_hopper_tiles(gate.device)]
    (tokens, width), (blocks, terms) = gate.shape, _grid(gate, tiles)
    joined, parts = gate.new_empty(tokens, 2 * width), gate.new_empty(blocks, *lows.shape)
    sums = gate.new_empty(terms, 3, adapters.down_a.numel(), dtype=torch.float32)
    wide, thin = (grad, gate, up, *joined.chunk(2, dim=1)), (down_low_grad, lows, parts, sums)
    _launch(_lora_swiglu_backward, tiles, wide, thin, adapters)
    return joined, parts.sum(0), [one.unflatten(1, matrix.shape) for one, matrix in zip(sums.unbind(1), adapters[:3])]
