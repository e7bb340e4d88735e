"""Draws a token from each row of logits, in one pass over them: first a bucket of the vocabulary, then within it."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from qvltrain_kernels.dispatch import power_of_two

BUCKET = tl.constexpr(2048)


@triton.jit
def _bucket(
    logits: tl.tensor, bucket: tl.tensor, banned: tl.tensor, temperature: float, VOCABULARY: tl.constexpr
) -> tl.tuple:
    """A bucket's logits at the temperature, and the same without the banned tokens."""
    token = bucket * BUCKET + tl.arange(0, BUCKET)
    logits += tl.program_id(0).to(tl.int64) * VOCABULARY
    values = tl.load(logits + token, token < VOCABULARY, other=float("-inf")).to(tl.float32) / temperature
    allowed = values
    if banned is not None:
        allowed = tl.where(tl.load(banned + token, token < VOCABULARY, other=True), float("-inf"), values)
    return values, allowed


@triton.jit
def _sample_buckets(
    logits: tl.tensor, banned: tl.tensor, summaries: tl.tensor, temperature: float,
    VOCABULARY: tl.constexpr, GREEDY: tl.constexpr,
) -> None:  # fmt: skip
    """Each bucket's largest logit; its mass relative to that; and its allowed tokens' best logit, or their mass."""
    values, allowed = _bucket(logits, tl.program_id(1), banned, temperature, VOCABULARY)
    largest = tl.maximum(tl.max(values), -1e30)
    summaries += 3 * (tl.program_id(0) * tl.num_programs(1) + tl.program_id(1))
    tl.store(summaries, largest)
    tl.store(summaries + 1, tl.sum(tl.exp(values - largest)))
    tl.store(summaries + 2, tl.max(allowed) if GREEDY else tl.sum(tl.exp(allowed - largest)))


@triton.jit
def _invert(mass: tl.tensor, fraction: tl.tensor) -> tl.tuple:
    """The entry at a fraction of the total mass, and how far into that entry the point lies."""
    mass, entry = mass.to(tl.float64), tl.arange(0, mass.shape[0])
    beyond = tl.cumsum(mass) - fraction * tl.sum(mass)
    # Whatever the rounding, an entry without mass is never taken.
    index = tl.min(tl.where((beyond > 0) & (mass > 0), entry, tl.max(tl.where(mass > 0, entry, 0))))
    return index, 1 - tl.sum(tl.where(entry == index, beyond, 0.0)) / tl.sum(tl.where(entry == index, mass, 0.0))


@triton.jit(do_not_specialize_on_alignment=["uniforms"])
def _sample(
    logits: tl.tensor, banned: tl.tensor, summaries: tl.tensor, uniforms: tl.tensor, tokens: tl.tensor,
    log_probs: tl.tensor, temperature: float, VOCABULARY: tl.constexpr, GREEDY: tl.constexpr, BUCKETS: tl.constexpr,
) -> None:  # fmt: skip
    row, bucket, count = tl.program_id(0), tl.arange(0, BUCKETS), tl.cdiv(VOCABULARY, BUCKET)
    summaries += 3 * (row * count + bucket)
    tops = tl.load(summaries, bucket < count, other=float("-inf"))
    largest = tl.max(tops)
    scales = tl.exp(tops - largest)
    total = tl.sum(scales * tl.load(summaries + 1, bucket < count, other=0.0))
    if GREEDY:
        chosen = tl.argmax(tl.load(summaries + 2, bucket < count, other=float("-inf")), axis=0)
    else:
        chosen, fraction = _invert(scales * tl.load(summaries + 2, bucket < count, other=0.0), tl.load(uniforms + row))
    values, allowed = _bucket(logits, chosen, banned, temperature, VOCABULARY)
    if GREEDY:
        within = tl.argmax(allowed, axis=0)
    else:
        within, _ = _invert(tl.exp(allowed - tl.max(allowed)), fraction)
    # Logits that are NaN must still give a token that exists.
    tl.store(tokens + row, tl.minimum(chosen * BUCKET + within, VOCABULARY - 1))
    logit = tl.sum(tl.where(tl.arange(0, BUCKET) == within, values, 0.0))
    tl.store(log_probs + row, (logit - largest) - tl.log(total))


def sample(logits: Tensor, uniform: Tensor, temperature: float, banned: Tensor) -> tuple[Tensor, Tensor]:
    """Tokens that are not among the ids `banned`, and their log-probabilities. A temperature of zero is greedy."""
    logits, (rows, vocabulary) = logits.contiguous(), logits.shape
    buckets, settings = -(-vocabulary // BUCKET.value), (float(temperature or 1), vocabulary, temperature == 0)
    mask = banned.new_zeros(vocabulary, dtype=torch.bool).index_fill_(0, banned, True) if len(banned) else None
    summaries = logits.new_empty(rows, buckets, 3, dtype=torch.float32)
    tokens, log_probs = logits.new_empty(rows, dtype=torch.long), summaries.new_empty(rows)
    _sample_buckets[rows, buckets](logits, mask, summaries, *settings, num_warps=2)
    _sample[(rows,)](
        logits, mask, summaries, uniform.contiguous(), tokens, log_probs, *settings, power_of_two(buckets), num_warps=8
    )
    return tokens, log_probs
