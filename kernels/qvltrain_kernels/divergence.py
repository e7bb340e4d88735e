"""The generalised Jensen-Shannon divergence of two output heads, in chunks, so that neither's full logits exist."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from qvltrain_kernels.cross_entropy import Criterion, chunk_tokens, softmax_losses_reference_, weighted_sum
from qvltrain_kernels.dispatch import triton_runs_on

# The matmuls want large chunks. Without Triton, the float32 arithmetic goes through each in slices, so many at once.
SLICE_BYTES, SLICES_ALIVE = 2**22, 4


class Divergence(NamedTuple):
    """With the teacher's P and the student's Q: beta KL(P‖M) + (1 - beta) KL(Q‖M), where M = beta P + (1 - beta) Q.

    A beta of 0 stands for KL(P‖Q), and one of 1 for KL(Q‖P). Where one head has more rows, the spare ones are left out.
    """

    beta: float
    temperature: float
    sft_alpha: float = 0.0  # the weight of the labels' cross-entropy, which is taken at temperature 1


class Distilled(NamedTuple):
    total: Tensor  # the sum of weights × losses, which alone has a gradient
    losses: Tensor
    divergences: Tensor  # the losses without their cross-entropy


def weighted_divergence(
    hidden: Tensor,
    head: Tensor,
    teacher_hidden: Tensor,
    teacher_head: Tensor,
    labels: Tensor,
    weights: Tensor,
    divergence: Divergence,
) -> Distilled:
    shared_head = teacher_head[: len(head)]
    divergences = hidden.new_empty(len(hidden), dtype=torch.promote_types(hidden.dtype, torch.float32))
    chunk_losses_ = _losses_in_slices_
    if triton_runs_on(hidden.device):
        from qvltrain_kernels import divergence_triton

        chunk_losses_ = divergence_triton.losses_

    def losses_(logits: Tensor, chunk: slice, chunk_weights: Tensor | None) -> Tensor:
        teacher_logits = teacher_hidden[chunk] @ shared_head.t()
        losses, divergences[chunk] = chunk_losses_(logits, teacher_logits, labels[chunk], chunk_weights, divergence)
        return losses

    return Distilled(*weighted_sum(hidden, head, Criterion(losses_, matrices=2), weights), divergences)


def working_bytes(tokens: int, vocabulary: int, element_size: int, head_trains: bool) -> int:
    """The most that logits and their temporaries take on a GPU."""
    chunk = min(tokens, chunk_tokens(vocabulary, 2 * element_size, True, head_trains))
    return vocabulary * (2 * element_size * chunk + SLICES_ALIVE * 4 * min(chunk, _slice_tokens(vocabulary)))


def _slice_tokens(vocabulary: int) -> int:
    return max(1, SLICE_BYTES // (4 * vocabulary))


def _losses_in_slices_(
    logits: Tensor, teacher_logits: Tensor, labels: Tensor, weights: Tensor | None, divergence: Divergence
) -> tuple[Tensor, Tensor]:
    size = _slice_tokens(logits.shape[1])
    results = [
        _losses_(
            logits[part], teacher_logits[part], labels[part], None if weights is None else weights[part], divergence
        )
        for part in (slice(start, start + size) for start in range(0, len(logits), size))
    ]
    losses, divergences = map(torch.cat, zip(*results))
    return losses, divergences


def _losses_(
    logits: Tensor, teacher_logits: Tensor, labels: Tensor, weights: Tensor | None, divergence: Divergence
) -> tuple[Tensor, Tensor]:
    """Each row's loss and divergence. With `weights`, also overwrite the logits with the weighted sum's gradient."""
    beta, temperature, sft_alpha = divergence
    shared, wide = teacher_logits.shape[1], torch.promote_types(logits.dtype, torch.float32)
    divergences, gradient = _jensen_shannon_(
        torch.log_softmax(teacher_logits.to(wide) / temperature, dim=1),
        torch.log_softmax(logits[:, :shared].to(wide) / temperature, dim=1),
        beta,
    )
    losses = divergences
    if sft_alpha:
        scaled = None if weights is None else sft_alpha * weights
        losses = divergences + sft_alpha * softmax_losses_reference_(logits, labels, scaled, 1.0)
    elif weights is not None:
        logits.zero_()
    if weights is not None:
        logits[:, :shared].addcmul_(gradient, weights[:, None] / temperature)
    return losses, divergences


def _jensen_shannon_(log_p: Tensor, log_q: Tensor, beta: float) -> tuple[Tensor, Tensor]:
    """Each row's divergence, and its gradient for the logits of Q. Both arguments are overwritten."""
    if beta == 0:
        p, q = log_p.exp(), log_q.exp()
        return log_p.sub_(log_q).mul_(p).sum(dim=1), q.sub_(p)
    if beta == 1:
        return _kl_and_gradient_(log_q, log_p)
    log_m = log_p + math.log(beta / (1 - beta))
    torch.logaddexp(log_m, log_q, out=log_m).add_(math.log(1 - beta))
    from_teacher = (log_p - log_m).mul_(log_p.exp_()).sum(dim=1)
    # M depends on Q too, but the two divergences' gradients through it add up to zero.
    from_student, gradient = _kl_and_gradient_(log_q, log_m)
    return beta * from_teacher + (1 - beta) * from_student, gradient.mul_(1 - beta)


def _kl_and_gradient_(log_q: Tensor, log_other: Tensor) -> tuple[Tensor, Tensor]:
    """KL(Q‖other), with the other held fixed. Both arguments are overwritten."""
    terms = torch.sub(log_q, log_other, out=log_other).mul_(q := log_q.exp_())
    kl = terms.sum(dim=1)
    return kl, terms.addcmul_(q, kl[:, None], value=-1)
