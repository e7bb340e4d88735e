"""Row-wise generalised Jensen-Shannon divergence that turns the student's logits into their gradient in place."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from qvltrain_kernels.dispatch import power_of_two
from qvltrain_kernels.divergence import Divergence

BLOCK, WARPS = 4096, 16
# For columns that do not exist. It is finite, so that their probability times any logarithm is zero.
ABSENT = tl.constexpr(-1e30)


@triton.jit
def _scaled(logits: tl.tensor, column: tl.tensor, scale: float, COLUMNS: tl.constexpr) -> tl.tensor:
    return tl.where(column < COLUMNS, tl.load(logits + column, column < COLUMNS).to(tl.float32) * scale, ABSENT)


@triton.jit
def _normaliser(logits: tl.tensor, scale: float, COLUMNS: tl.constexpr, BLOCK: tl.constexpr) -> tl.tuple:
    """The largest scaled logit and the log-sum relative to it, apart, as their sum would round the latter."""
    largest, total = float("-inf"), 0.0
    for start in range(0, COLUMNS, BLOCK):
        values = _scaled(logits, start + tl.arange(0, BLOCK), scale, COLUMNS)
        new_largest = tl.maximum(largest, tl.max(values))
        total = total * tl.exp(largest - new_largest) + tl.sum(tl.exp(values - new_largest))
        largest = new_largest
    return largest, tl.log(total)


@triton.jit
def _log_softmax(
    logits: tl.tensor, column: tl.tensor, scale: float, normaliser: tl.tuple, COLUMNS: tl.constexpr
) -> tl.tensor:
    return _scaled(logits, column, scale, COLUMNS) - normaliser[0] - normaliser[1]


@triton.jit
def _terms(log_p: tl.tensor, log_q: tl.tensor, BETA: tl.constexpr) -> tl.tuple:
    """Each column's part of the teacher's KL divergence, and of the student's, with their weights."""
    p, q = tl.exp(log_p), tl.exp(log_q)
    if BETA == 0:
        terms = p * (log_p - log_q), tl.zeros_like(q)
    elif BETA == 1:
        terms = tl.zeros_like(p), q * (log_q - log_p)
    else:
        # Where the mixture underflows, so do both of the factors before its logarithm.
        log_m = tl.log(tl.maximum(BETA * p + (1 - BETA) * q, 1e-37))
        terms = BETA * p * (log_p - log_m), (1 - BETA) * q * (log_q - log_m)
    return terms


@triton.jit(do_not_specialize_on_alignment=["labels", "weights"])
def _divergences(
    logits: tl.tensor, teacher_logits: tl.tensor, labels: tl.tensor, weights: tl.tensor, losses: tl.tensor,
    divergences: tl.tensor, scale: float, BETA: tl.constexpr, SFT_ALPHA: tl.constexpr, VOCABULARY: tl.constexpr,
    SHARED: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    logits, teacher_logits = logits + row * VOCABULARY, teacher_logits + row * SHARED
    teacher, student = (
        _normaliser(teacher_logits, scale, SHARED, 4 * BLOCK),
        _normaliser(logits, scale, SHARED, 4 * BLOCK),
    )
    from_teacher, from_student = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32)
    for start in range(0, SHARED, BLOCK):
        column = start + tl.arange(0, BLOCK)
        log_p = _log_softmax(teacher_logits, column, scale, teacher, SHARED)
        terms = _terms(log_p, _log_softmax(logits, column, scale, student, SHARED), BETA)
        from_teacher, from_student = from_teacher + terms[0], from_student + terms[1]
    student_sum = tl.sum(from_student)
    loss = tl.sum(from_teacher) + student_sum
    tl.store(divergences + row, loss)
    if SFT_ALPHA != 0:
        label, plain = tl.load(labels + row), _normaliser(logits, 1.0, VOCABULARY, 4 * BLOCK)
        loss -= SFT_ALPHA * _log_softmax(logits, label, 1.0, plain, VOCABULARY)
    tl.store(losses + row, loss)

    if weights is not None:
        weight = tl.load(weights + row)
        # The label's logit must be read before any thread overwrites it.
        tl.debug_barrier()
        for start in range(0, VOCABULARY, BLOCK):
            column = start + tl.arange(0, BLOCK)
            log_p = _log_softmax(teacher_logits, column, scale, teacher, SHARED)
            log_q = _log_softmax(logits, column, scale, student, SHARED)
            if BETA == 0:
                gradient = (tl.exp(log_q) - tl.exp(log_p)) * scale
            else:
                gradient = (_terms(log_p, log_q, BETA)[1] - tl.exp(log_q) * student_sum) * scale
            if SFT_ALPHA != 0:
                probability = tl.exp(_log_softmax(logits, column, 1.0, plain, VOCABULARY))
                gradient += SFT_ALPHA * (probability - tl.where(column == label, 1.0, 0.0))
            tl.store(logits + column, gradient * weight, column < VOCABULARY)


def losses_(
    logits: Tensor, teacher_logits: Tensor, labels: Tensor, weights: Tensor | None, divergence: Divergence
) -> tuple[Tensor, Tensor]:
    (rows, vocabulary), (beta, temperature, sft_alpha) = logits.shape, divergence
    losses, divergences = (logits.new_empty(rows, dtype=torch.float32) for _ in range(2))
    _divergences[(rows,)](
        logits, teacher_logits, labels.contiguous(), None if weights is None else weights.contiguous(), losses,
        divergences, 1 / temperature, beta, sft_alpha, vocabulary, teacher_logits.shape[1],
        min(BLOCK, power_of_two(vocabulary)), num_warps=WARPS,
    )  # fmt: skip
    return losses, divergences
