"""Row-wise softmax loss that turns logits into their gradient in place."""

import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def _softmax_losses(
    logits: tl.tensor, labels: tl.tensor, weights: tl.tensor, losses: tl.tensor, inverse_temperature: float,
    VOCABULARY: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    logits += row * VOCABULARY
    label = tl.load(labels + row)
    chosen = tl.load(logits + label).to(tl.float32) * inverse_temperature
    largest, total = float("-inf"), 0.0
    for start in range(0, VOCABULARY, BLOCK):
        column = start + tl.arange(0, BLOCK)
        values = tl.load(logits + column, column < VOCABULARY, other=float("-inf")).to(tl.float32)
        values *= inverse_temperature
        new_largest = tl.maximum(largest, tl.max(values))
        total = total * tl.exp(largest - new_largest) + tl.sum(tl.exp(values - new_largest))
        largest = new_largest
    tl.store(losses + row, (largest - chosen) + tl.log(total))

    if weights is not None:
        weight = tl.load(weights + row) * inverse_temperature
        for start in range(0, VOCABULARY, BLOCK):
            column = start + tl.arange(0, BLOCK)
            values = tl.load(logits + column, column < VOCABULARY, other=0.0).to(tl.float32)
            probability = tl.exp(values * inverse_temperature - largest) * (1.0 / total)
            tl.store(logits + column, (probability - tl.where(column == label, 1.0, 0.0)) * weight, column < VOCABULARY)


def softmax_losses_(logits: Tensor, labels: Tensor, weights: Tensor | None, temperature: float) -> Tensor:
    rows, vocabulary = logits.shape
    losses = logits.new_empty(rows, dtype=torch.float32)
    block = min(16384, triton.next_power_of_2(vocabulary))
    weights = None if weights is None else _aligned(weights)
    _softmax_losses[(rows,)](
        logits, _aligned(labels), weights, losses, 1 / temperature, vocabulary, block, num_warps=16
    )
    return losses


def _aligned(vector: Tensor) -> Tensor:
    # Triton compiles again for a pointer that is not 16-byte aligned.
    return vector if vector.is_contiguous() and vector.data_ptr() % 16 == 0 else vector.clone()
