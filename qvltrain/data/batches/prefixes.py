"""Which tokens of a sequence need no place in the stream, because the sequence before it starts with the same."""

import itertools
from collections.abc import Sequence

import numpy as np
import torch

from qvltrain.data.chat.sequence import TokenSequence
from qvltrain.models.inputs import Sharing
from qvltrain_kernels.branches import Branches

# A pass that shares copies each mixer's inputs and mixes once more in backward, which a shorter text does not repay.
LEAST_TOKENS, LEAST_SHARE = 32, 0.2


def is_worth_sharing(prefix: int, tokens: int, has_pictures: bool) -> bool:
    return has_pictures or prefix >= max(LEAST_TOKENS, LEAST_SHARE * tokens)


def shared_tokens(previous: TokenSequence, sequence: TokenSequence) -> int:
    """A sequence keeps its targets to itself, and so the token that predicts its first label."""
    labelled = np.flatnonzero(sequence.weights[1:])
    limit = min(len(previous), len(sequence) - 1 if sequence.pooled or not len(labelled) else int(labelled[0]))
    differing = np.flatnonzero(previous.ids[:limit] != sequence.ids[:limit])
    length = int(differing[0] if len(differing) else limit)
    # Placeholders are alike whatever they stand for. A picture or a clip is shared whole, or not at all.
    media_start = 0
    for pair in itertools.zip_longest(previous.spans, sequence.spans):
        span = min(filter(None, pair), key=lambda span: span.start)
        if span.first_frame == 0:
            media_start = span.start
        if span.start + span.tokens > length or pair[0] != pair[1]:
            length = min(length, media_start)
            break
    has_pictures = any(span.start < length for span in sequence.spans)
    return length if is_worth_sharing(length, len(sequence), has_pictures) else 0


def shared_in_pass(sequences: Sequence[TokenSequence], keys: Sequence[tuple[int, int]]) -> list[int]:
    """For each sequence. It shares only if the one before it in the pass is also the one before it in its row."""
    return [
        shared_tokens(sequences[place - 1], sequences[place]) if place and keys[place - 1] == (row, number - 1) else 0
        for place, (row, number) in enumerate(keys)
    ]


def sharing_of(lengths: Sequence[int], shared: Sequence[int]) -> Sharing | None:
    if not any(shared):
        return None
    parts, tokens = [np.empty(0, np.int64)], 0
    for length, prefix in zip(lengths, shared, strict=True):
        parts.append(np.concatenate([parts[-1][:prefix], np.arange(tokens, tokens + length - prefix)]))
        tokens += length - prefix
    sources = np.concatenate(parts)
    copies = np.argsort(sources, kind="stable")
    first_copies = np.searchsorted(sources[copies], np.arange(tokens))
    tables = map(torch.from_numpy, (sources, copies[first_copies], copies, first_copies))
    return Sharing(Branches.of(lengths, shared), *tables)
