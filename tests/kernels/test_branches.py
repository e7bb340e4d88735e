"""The tables of `Branches`, read as the kernels read them, against who sees whom in whole sequences."""

import random

import pytest
import torch

from qvltrain_kernels.branches import Branches
from tests.support.branches import seen_by_queries, seen_from_keys


def seen_in_sequences(lengths, shared):
    tokens = sum(lengths) - sum(shared)
    seen, fresh, sequence = torch.zeros(tokens, tokens, dtype=torch.int32), iter(range(tokens)), []
    for length, prefix in zip(lengths, shared):
        sequence = sequence[:prefix] + [next(fresh) for _ in range(length - prefix)]
        for place, token in enumerate(sequence):
            seen[token, sequence[: place + 1]] = 1
    return seen


@pytest.mark.parametrize("seed", range(20))
def test_each_visible_pair_is_visited_once(seed):
    rng, lengths, shared = random.Random(seed), [], []
    for _ in range(8):
        previous = lengths[-1] if lengths else 0
        shared.append(rng.choice([0, previous, rng.randint(0, previous), *shared[-1:]]))
        lengths.append(shared[-1] + rng.randint(1, 12))
    branches, expected = Branches.of(lengths, shared), seen_in_sequences(lengths, shared)
    assert torch.equal(seen_by_queries(branches), expected)
    assert torch.equal(seen_from_keys(branches), expected)
