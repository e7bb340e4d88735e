"""Where this rank stands among the others, and how they agree on the host."""

from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch.distributed as dist

from qvltrain.errors import RunFault, UserError

Value = TypeVar("Value")


@dataclass
class Mesh:
    """Neighbouring ranks form a sequence-parallel group; the groups are data parallel."""

    rank: int = 0
    size: int = 1
    sequence_size: int = 1
    sequence_group: Any = None
    host_group: Any = None  # gloo, so that agreeing never waits for a GPU

    @classmethod
    def create(cls, sequence_size: int = 1, timeout: timedelta | None = None) -> "Mesh":
        """Of the running process group. Every rank must call this."""
        rank, size = dist.get_rank(), dist.get_world_size()
        if size % sequence_size:
            raise UserError(f"parallel.sequence: {sequence_size} does not divide the number of devices, {size}")
        sequence_group = dist.new_subgroups(sequence_size, timeout=timeout)[0] if sequence_size > 1 else None
        return cls(rank, size, sequence_size, sequence_group, dist.new_group(backend="gloo", timeout=timeout))

    @property
    def data_rank(self) -> int:
        return self.rank // self.sequence_size

    @property
    def data_size(self) -> int:
        return self.size // self.sequence_size

    @property
    def sequence_rank(self) -> int:
        return self.rank % self.sequence_size

    def gather(self, value: Value) -> list[Value]:
        """Every rank's value, in rank order."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, group=self.host_group)
        return values

    def together(self, action: Callable[[], Value]) -> list[Value]:
        """Every rank's result of an action without collectives. If it fails on one rank, all raise that error."""
        result, failure = None, None
        try:
            result = action()
        except (UserError, RunFault, OSError) as error:
            failure = error
        outcomes = self.gather((result, failure))
        for _, error_of_rank in outcomes:
            if error_of_rank is not None:
                raise error_of_rank
        return [result for result, _ in outcomes]  # type: ignore[misc]

    def on_first(self, action: Callable[[], Value]) -> Value:
        """Run an action on rank 0 while the others wait for its result, or its error."""
        return self.together(lambda: action() if self.rank == 0 else None)[0]  # type: ignore[return-value]
