"""The vectors of all sequences of an index, collected pass by pass for a search."""

from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from qvltrain.config.schema import BatchConfig
from qvltrain.data.batches.index import Index
from qvltrain.data.batches.schedule import Schedule
from qvltrain.data.batches.steps import Step, StepBuilder
from qvltrain.models.inputs import MicroBatch
from qvltrain.parallel.mesh import Mesh
from qvltrain.tasks.embedding.search import MISSING, Vectors
from qvltrain.tasks.retrieval.rows import RetrievalSequence


def fill_passes(steps: StepBuilder) -> None:
    """Without a loss a step has no meaning, so let each be one full pass on every rank."""
    tokens = steps.index.per_row(steps.index.sequences["tokens"])
    steps.schedule = Schedule(tokens, BatchConfig(tokens=steps.micro_tokens * steps.data_size), None, False)


class Collected(NamedTuple):
    """A sequence is known by its number in the index. One whose row was skipped has no original and no role."""

    vectors: Vectors
    # The first sequence with the same input. In a search among these, copies tie however their passes were rounded.
    originals: np.ndarray
    roles: np.ndarray


class Collector:
    def __init__(self, index: Index, width: int) -> None:
        self.index = index
        # Only the pages that get written take memory, so each rank pays for its own share.
        self.held = torch.from_numpy(np.empty((len(index.sequences), width), np.float32))
        self.numbers: list[int] = []
        self.identities: list[bytes] = []
        self.roles: list[str] = []
        self.finite = True

    def add(self, step: Step, batch: MicroBatch, outputs: Tensor) -> None:
        """`outputs` has a vector for each of the batch's targets."""
        self.held[len(self.numbers) :][: len(outputs)] = outputs
        self.finite &= bool(outputs.isfinite().all())
        for target in batch.targets.sequence.tolist():
            row, part = batch.keys[target]
            self.numbers.append(int(self.index.starts[row]) + part)
            sequence = cast(RetrievalSequence, step.sequences[row][part])
            self.identities.append(sequence.identity())
            # The losses over labelled pairs list an unrelated document as a positive with a label of 0 or less.
            self.roles.append("negative" if sequence.role == "positive" and sequence.label <= 0 else sequence.role)

    def finish(self, mesh: Mesh, device: torch.device) -> Collected:
        """Every rank must call this."""
        mine = np.array(self.numbers, np.int64), np.array(self.identities, "S16"), np.array(self.roles, "U8")
        numbers, identities, roles = (np.concatenate(column) for column in zip(*mesh.gather(mine)))
        order, count = np.argsort(numbers), len(self.index.sequences)
        _, first, group = np.unique(identities[order], return_index=True, return_inverse=True)
        rows = np.full(count, MISSING)
        rows[self.numbers] = np.arange(len(self.numbers))
        collected = Collected(Vectors(self.held, rows, mesh, device), np.full(count, MISSING), np.zeros(count, "U8"))
        collected.originals[numbers[order]], collected.roles[numbers] = numbers[order][first][group], roles
        return collected
