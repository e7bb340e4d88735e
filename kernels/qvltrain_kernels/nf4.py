"""Frozen weights in bitsandbytes' 4-bit NormalFloat format. That package's kernels quantise and dequantise them."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor, nn

SCALE_LEVELS = 256
MOST_ELEMENTS = 2**31 - 1  # of one weight; the kernels count them in 32 bits
# Of a stack of matrices, such as a layer's experts, about so many elements are dequantised at a time.
STRETCH_ELEMENTS = 2**26


@dataclass(frozen=True)
class NF4Format:
    """How a weight lies in one buffer of bytes, which an engine can shard, gather and move like any other.

    The flattened weight is cut into blocks. Each has a scale, and each element a 4-bit code. Under double quantisation
    a scale is itself a byte: `levels[byte] * its group's scale + offset`.
    """

    shape: tuple[int, ...]
    block: int = 64
    scale_group: int | None = 256  # None keeps the scales in float32.

    @cached_property
    def sizes(self) -> list[int]:
        """Bytes of the codes and the scales; then of the groups' scales, the levels and the offset."""
        elements = math.prod(self.shape)
        codes, blocks = -(-elements // 2), -(-elements // self.block)
        if self.scale_group is None:
            return [codes, 4 * blocks]
        return [codes, blocks, 4 * -(-blocks // self.scale_group), 4 * SCALE_LEVELS, 4]

    @cached_property
    def _spans(self) -> list[int]:
        """Each part's size, and the gap that aligns the next one for vector loads."""
        return [span for size in self.sizes for span in (size, -size % 16)]

    @property
    def nbytes(self) -> int:
        return sum(self._spans)

    @cached_property
    def stretch(self) -> int:
        """How much of the first axis is dequantised at a time. A stretch must start at a block."""
        each = math.prod(self.shape[1:])
        if len(self.shape) < 3 or each % self.block:
            return self.shape[0]
        return math.ceil(self.shape[0] / math.ceil(self.shape[0] / max(1, STRETCH_ELEMENTS // each)))

    def temporary_bytes(self, element_size: int) -> int:
        """While the weight is in use."""
        return element_size * self.stretch * math.prod(self.shape[1:]) + 4 * (math.prod(self.shape) // self.block)

    def parts(self, packed: Tensor) -> tuple[Tensor, ...]:
        return packed.split_with_sizes(self._spans)[::2]

    def pack(self, *parts: Tensor) -> Tensor:
        packed = torch.zeros(self.nbytes, dtype=torch.uint8, device=parts[0].device)
        _copy_bytes(self.parts(packed), parts)
        return packed

    def quantize(self, weight: Tensor, device: torch.device | None = None) -> Tensor:
        """As bitsandbytes does, but only a stretch at a time goes to `device`."""
        from bitsandbytes.functional import quantize_4bit, quantize_blockwise

        packed = torch.zeros(self.nbytes, dtype=torch.uint8, device=device or weight.device)
        codes, *rooms = self.parts(packed)
        pieces = []
        for stretch in weight.reshape(self.shape).split(self.stretch):
            own, state = quantize_4bit(stretch.to(packed.device), blocksize=self.block, quant_type="nf4")
            codes[: own.numel()], codes = own.flatten(), codes[own.numel() :]
            pieces.append(state.absmax)
        parts = [scales := torch.cat(pieces)]
        if self.scale_group is not None:
            offset = scales.mean()
            stored, nested = quantize_blockwise(scales - offset, blocksize=self.scale_group)
            parts = [stored, nested.absmax, nested.code, offset]
        _copy_bytes(rooms, parts)
        return packed

    def scales(self, stored: Tensor, *nested: Tensor) -> Tensor:
        """From the parts that follow the codes. The offset stays on the device, so nothing waits for the host."""
        if self.scale_group is None:
            return stored.view(torch.float32)
        groups, levels, offset = (part.view(torch.float32) for part in nested)
        decode = torch.ops.bitsandbytes.dequantize_blockwise.default
        return decode(stored, groups, levels, self.scale_group, torch.float32).add_(offset)

    def decode(self, codes: Tensor, scales: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Of the whole weight, or of some of its blocks."""
        return torch.ops.bitsandbytes.dequantize_4bit.default(codes, scales, self.block, "nf4", shape, dtype)


def _copy_bytes(rooms: Sequence[Tensor], parts: Sequence[Tensor]) -> None:
    for room, part in zip(rooms, parts, strict=True):
        room.copy_(part.reshape(-1).view(torch.uint8))


class NF4Weight(nn.Module):
    """Takes a frozen parameter's place in any module, and answers what layers ask of a weight but for its values."""

    requires_grad = False

    def __init__(self, format: NF4Format, dtype: torch.dtype) -> None:
        import bitsandbytes  # noqa: F401  It registers its operators.

        super().__init__()
        self.format, self.shape, self.dtype = format, torch.Size(format.shape), dtype
        self.packed = nn.Parameter(torch.empty(format.nbytes, dtype=torch.uint8), requires_grad=False)

    def numel(self) -> int:
        return self.shape.numel()

    def new_empty(self, *shape: int) -> Tensor:
        return self.packed.new_empty(shape, dtype=self.dtype)

    def dequantize(self) -> Tensor:
        return self.format.decode(*self._codes_and_scales(), self.shape, self.dtype)

    def stretches(self) -> Iterator[tuple[int, Tensor]]:
        """Where each starts on the first axis, and its values."""
        (codes, scales), format, each = self._codes_and_scales(), self.format, self.shape[1:].numel()
        for first in range(0, self.shape[0], format.stretch):
            count, start = min(format.stretch, self.shape[0] - first), first * each
            own_codes = codes.narrow(0, start // 2, math.ceil(count * each / 2))
            own_scales = scales.narrow(0, start // format.block, math.ceil(count * each / format.block))
            yield first, format.decode(own_codes, own_scales, (count, *self.shape[1:]), self.dtype)

    def _codes_and_scales(self) -> tuple[Tensor, Tensor]:
        # In torch 2.11, FSDP2 gathers each byte as a number of the working dtype, which holds it exactly.
        codes, *scales = self.format.parts(self.packed.byte())
        return codes, self.format.scales(*scales)


Weight = Tensor | NF4Weight


def dense(weight: Weight) -> Tensor:
    """A weight's values. Let go of them after one use: a quantised weight's are a temporary."""
    return weight.dequantize() if isinstance(weight, NF4Weight) else weight


def stretches(weight: Weight) -> Iterator[tuple[int, Tensor]]:
    """The same for some of a stack's matrices at a time, each stretch with the number of its first."""
    return weight.stretches() if isinstance(weight, NF4Weight) else iter([(0, weight)])
