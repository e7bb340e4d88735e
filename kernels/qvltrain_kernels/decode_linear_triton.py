"""Linear maps of a few tokens, whose time is that of reading the weights, and the norm between them.

Every multiprocessor must read its share. A matrix with few rows is therefore split along its inputs too, and gives
partial sums, which the norm after it adds up.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from qvltrain_kernels.dispatch import multiprocessors, power_of_two
from qvltrain_kernels.early_launch import await_inputs, launch_next, launch_options
from qvltrain_kernels.linear import Projection

TOKENS = tl.constexpr(64)  # of a tile
MAX_SPLITS = 8


class Tiling(NamedTuple):
    outputs: int
    inputs: int
    stages: int

    def options(self, device: torch.device) -> dict[str, int]:
        return {"OUTPUTS": self.outputs, "BLOCK": self.inputs, "num_stages": self.stages, **launch_options(device)}


# Timed on an H100. With adapters of the highest rank they still fit its shared memory.
JOINED, GATED, IN_PARTS = Tiling(32, 128, 4), Tiling(64, 64, 4), Tiling(64, 64, 6)


@triton.jit
def _tiles(projection: Projection, outputs: tl.tensor, INPUTS: tl.constexpr, RANK: tl.constexpr) -> tl.tuple:
    """The rows that the tokens are multiplied with: the weight's, and an adapter's. A low rank's are repeated."""
    tiles: tl.tuple = (projection.weight + outputs.to(tl.int64)[None, :] * INPUTS,)
    if RANK > 0:
        ranks = tl.arange(0, max(16, triton.next_power_of_2(RANK))) % RANK
        tiles += (projection.lora_a + ranks[None, :] * INPUTS,)
    return tiles


@triton.jit
def _products(
    x: tl.tensor, exists: tl.tensor, tiles: tl.tuple, first: tl.tensor, COUNT: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tuple:
    """The tokens times each tile, over `COUNT` inputs from `first` on."""
    sums: tl.tuple = ()
    for number in tl.static_range(len(tiles)):
        sums += (tl.zeros([TOKENS, tiles[number].shape[1]], tl.float32),)
    for start in range(0, COUNT, BLOCK):
        inputs = first + start + tl.arange(0, BLOCK)
        tokens = tl.load(x + inputs[None, :], exists, other=0.0)
        added: tl.tuple = ()
        for number in tl.static_range(len(tiles)):
            added += (tl.dot(tokens, tl.load(tiles[number] + inputs[:, None]), sums[number]),)
        sums = added
    return sums


@triton.jit
def _finished(
    projection: Projection, product: tl.tensor, down: tl.tensor, outputs: tl.tensor, first_split: tl.tensor,
    RANK: tl.constexpr, BIASED: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    if RANK > 0:
        ranks = tl.arange(0, down.shape[1])[:, None]
        up = tl.load(projection.lora_b + outputs[None, :] * RANK + ranks, ranks < RANK, other=0.0)
        product += tl.dot(down.to(up.dtype), up) * projection.lora_scale
    if BIASED:
        product += tl.load(projection.bias + outputs[None, :], first_split, other=0.0)
    return product


@triton.jit
def _project_tile(
    x: tl.tensor, exists: tl.tensor, projection: Projection, first: tl.tensor, INPUTS: tl.constexpr,
    RANK: tl.constexpr, BIASED: tl.constexpr, SPLITS: tl.constexpr, OUTPUTS: tl.constexpr, BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    outputs, start = first + tl.arange(0, OUTPUTS), tl.program_id(2) * (INPUTS // SPLITS)
    await_inputs(EARLY)
    launch_next(EARLY)
    sums = _products(x, exists, _tiles(projection, outputs, INPUTS, RANK), start, INPUTS // SPLITS, BLOCK)
    return _finished(projection, sums[0], sums[len(sums) - 1], outputs, tl.program_id(2) == 0, RANK, BIASED)


@triton.jit(do_not_specialize=["tokens"])
def _decode_project(
    x: tl.tensor, y: tl.tensor, projections: tl.tuple, tokens: int, ENDS: tl.constexpr, RANKS: tl.constexpr,
    BIASED: tl.constexpr, INPUTS: tl.constexpr, SPLITS: tl.constexpr, OUTPUTS: tl.constexpr, BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:  # fmt: skip
    """The results lie side by side in y [splits, tokens, outputs]. `ENDS` is 0, and the end of each."""
    token, first = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)[:, None], tl.program_id(1) * OUTPUTS
    y += (tl.program_id(2) * tokens + token) * ENDS[len(projections)] + first + tl.arange(0, OUTPUTS)[None, :]
    for number in tl.static_range(len(projections)):
        if (first >= ENDS[number]) & (first < ENDS[number + 1]):
            result = _project_tile(
                x + token * INPUTS, token < tokens, projections[number], first - ENDS[number],
                INPUTS, RANKS[number], BIASED[number], SPLITS, OUTPUTS, BLOCK, EARLY,
            )  # fmt: skip
            tl.store(y, result, token < tokens)


@triton.jit(do_not_specialize=["tokens"])
def _decode_swiglu(
    x: tl.tensor, y: tl.tensor, gate: Projection, up: Projection, tokens: int, WIDTH: tl.constexpr, RANKS: tl.constexpr,
    BIASED: tl.constexpr, INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, BLOCK: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    token, first = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)[:, None], tl.program_id(1) * OUTPUTS
    outputs = first + tl.arange(0, OUTPUTS)
    await_inputs(EARLY)
    gate_tiles, up_tiles = _tiles(gate, outputs, INPUTS, RANKS[0]), _tiles(up, outputs, INPUTS, RANKS[1])
    sums = _products(x + token * INPUTS, token < tokens, gate_tiles + up_tiles, 0, INPUTS, BLOCK)
    # Only now: on an H100 an earlier start of the next matmul costs a layer 2 microseconds.
    launch_next(EARLY)
    gates = _finished(gate, sums[0], sums[len(gate_tiles) - 1], outputs, True, RANKS[0], BIASED[0])
    ups = _finished(up, sums[len(gate_tiles)], sums[len(sums) - 1], outputs, True, RANKS[1], BIASED[1])
    tl.store(y + token * WIDTH + outputs[None, :], gates * tl.sigmoid(gates) * ups, token < tokens)


@triton.jit
def _decode_norm(
    xs: tl.tensor, updates: tl.tensor, weight: tl.tensor, totals: tl.tensor, outputs: tl.tensor, eps: float,
    OFFSET: tl.constexpr, SPLITS: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    launch_next(EARLY)
    column = tl.arange(0, BLOCK)
    index, mask = tl.program_id(0) * WIDTH + column, column < WIDTH
    await_inputs(EARLY)
    x, gain = tl.load(xs + index, mask, other=0.0), OFFSET + tl.load(weight + column, mask).to(tl.float32)
    update = tl.zeros([BLOCK], tl.float32)
    for split in tl.static_range(SPLITS):
        update += tl.load(updates + split * tl.num_programs(0) * WIDTH + index, mask, other=0.0)
    # Rounded where a training pass rounds.
    x = (x.to(tl.float32) + update.to(x.dtype).to(tl.float32)).to(x.dtype)
    tl.store(totals + index, x, mask)
    x = x.to(tl.float32)
    tl.store(outputs + index, x * tl.rsqrt(tl.sum(x * x) / WIDTH + eps) * gain, mask)


def _filled(projection: Projection) -> Projection:
    """Triton 3.6 takes no None in a tuple, so the weight stands in for what is absent, and is not read there."""
    absent: dict[str, Any] = {name: projection.weight for name, part in projection._asdict().items() if part is None}
    return projection._replace(lora_scale=float(projection.lora_scale), **absent)


def _ranks_and_biased(projections: Sequence[Projection]) -> tuple[tuple[int, ...], tuple[bool, ...]]:
    ranks = tuple(0 if one.lora_a is None else len(one.lora_a) for one in projections)
    return ranks, tuple(one.bias is not None for one in projections)


def _project(tiling: Tiling, x: Tensor, projections: Sequence[Projection], y: Tensor) -> Tensor:
    (splits, tokens, width), ends = y.shape, [0]
    for projection in projections:
        ends.append(ends[-1] + projection.weight.shape[0])
    _decode_project[-(-tokens // TOKENS.value), width // tiling.outputs, splits](
        x.contiguous(), y, tuple(map(_filled, projections)), tokens, tuple(ends), *_ranks_and_biased(projections),
        x.shape[1], splits, **tiling.options(x.device),
    )  # fmt: skip
    return y


def project(x: Tensor, projections: Sequence[Projection]) -> Sequence[Tensor]:
    widths = [projection.weight.shape[0] for projection in projections]
    return _project(JOINED, x, projections, x.new_empty(1, len(x), sum(widths)))[0].split(widths, dim=1)


def project_in_parts(x: Tensor, projection: Projection) -> Tensor:
    """Float32 [parts, tokens, outputs], for `add_rms_norm` to sum."""
    width, inputs = projection.weight.shape
    programs = -(-len(x) // TOKENS.value) * width // IN_PARTS.outputs
    most = min(MAX_SPLITS, max(1, multiprocessors(x.device) // programs))
    splits = next(count for count in range(most, 0, -1) if inputs % (count * IN_PARTS.inputs) == 0)
    return _project(IN_PARTS, x, [projection], x.new_empty(splits, len(x), width, dtype=torch.float32))


def project_swiglu(x: Tensor, gate: Projection, up: Projection) -> Tensor:
    (tokens, inputs), width = x.shape, gate.weight.shape[0]
    y = x.new_empty(tokens, width)
    _decode_swiglu[-(-tokens // TOKENS.value), width // GATED.outputs](
        x.contiguous(), y, _filled(gate), _filled(up), tokens, width, *_ranks_and_biased((gate, up)), inputs,
        **GATED.options(x.device),
    )  # fmt: skip
    return y


def add_rms_norm(x: Tensor, update: Tensor, weight: Tensor, eps: float, offset: float = 0.0) -> tuple[Tensor, Tensor]:
    """`update` is shaped like x, or is what `project_in_parts` gives."""
    (tokens, width), total, output = x.shape, x.new_empty(x.shape), x.new_empty(x.shape)
    block = power_of_two(width)
    _decode_norm[(tokens,)](
        x.contiguous(), update.contiguous(), weight, total, output, eps, offset, update.numel() // x.numel(), width,
        block, num_warps=min(16, max(1, block // 256)), **launch_options(x.device),
    )  # fmt: skip
    return total, output
