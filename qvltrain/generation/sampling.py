"""From logits to the next token, given a uniform random number per sequence."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from qvltrain_kernels.dispatch import triton_runs_on

BUCKET = 512


@dataclass(frozen=True)
class Sampling:
    max_new_tokens: int
    stop_ids: tuple[int, ...]
    temperature: float = 1.0  # zero is greedy
    top_k: int = 0  # zero keeps all
    top_p: float = 1.0
    banned_ids: tuple[int, ...] = ()
    keeps_picks: bool = False  # Completions say which experts each token went to.


def sample(logits: Tensor, uniform: Tensor, sampling: Sampling, banned: Tensor) -> tuple[Tensor, Tensor]:
    """Tokens, and their log-probabilities at the temperature but before any filter, as a trainer computes them."""
    filters = sampling.temperature > 0 and (sampling.top_k > 0 or sampling.top_p < 1)
    if triton_runs_on(logits.device) and not filters:
        from qvltrain_kernels import sampling_triton

        return sampling_triton.sample(logits, uniform, sampling.temperature, banned)
    log_probs = torch.log_softmax(logits.float() / (sampling.temperature or 1.0), dim=-1)
    allowed = log_probs.index_fill(1, banned, float("-inf")) if len(banned) else log_probs
    if sampling.temperature == 0:
        tokens = allowed.argmax(dim=-1, keepdim=True)
    elif filters:
        kept = min(sampling.top_k, allowed.shape[1]) if sampling.top_k > 0 else allowed.shape[1]
        best, order = allowed.topk(kept, dim=-1)
        mass = best.softmax(dim=-1)
        tokens = order.gather(1, _draw(mass * (mass.cumsum(dim=-1) - mass < sampling.top_p), uniform))
    else:
        tokens = _draw(allowed.exp(), uniform)
    return tokens[:, 0], log_probs.gather(1, tokens)[:, 0]


def _draw(mass: Tensor, uniform: Tensor) -> Tensor:
    """Invert the cumulative distribution, by bucket and then within it: one long running sum is slow and inexact."""
    buckets = F.pad(mass, (0, -mass.shape[1] % BUCKET)).unflatten(1, (-1, BUCKET))
    bucket, fraction = _invert(buckets.sum(dim=2), uniform[:, None])
    within, _ = _invert(buckets.gather(1, bucket[:, :, None].expand(-1, 1, BUCKET))[:, 0], fraction)
    return (bucket * BUCKET + within).clamp(max=mass.shape[1] - 1)


def _invert(mass: Tensor, fraction: Tensor) -> tuple[Tensor, Tensor]:
    """The entry at a fraction of the total mass, and how far into that entry the point lies."""
    running = mass.double().cumsum(dim=1)
    point = fraction.clamp(0, 1 - 1e-12) * running[:, -1:]
    index = (running <= point).sum(dim=1, keepdim=True).clamp(max=mass.shape[1] - 1)
    return index, 1 - (running.gather(1, index) - point) / mass.gather(1, index)
