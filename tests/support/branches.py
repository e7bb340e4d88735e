"""How often the attention kernels visit each pair, [queries, keys], if they follow the tables of `Branches`."""

import torch

BLOCK = 4


def seen_by_queries(branches):
    table = branches.blocks(torch.device("cpu"), BLOCK, "before").tolist()
    seen = torch.zeros(2 * [sum(branches.lengths)], dtype=torch.int32)
    for start, length, offset, link in table:
        queries = slice(start + offset, start + min(offset + BLOCK, length))
        seen[queries, start : start + length] += 1
        while link:
            start, length, _, link = table[link - 1]
            seen[queries, start : start + length] += 1
    return seen.tril()


def seen_from_keys(branches):
    seen = torch.zeros(2 * [sum(branches.lengths)], dtype=torch.int32)
    for start, length, offset, link in branches.blocks(torch.device("cpu"), BLOCK, "after").tolist():
        seen[start + offset : start + length + link, start + offset : start + min(offset + BLOCK, length)] += 1
    return seen.tril()
