"""Prediction for embedders and rerankers, whose result comes from the last token of each sequence."""

from abc import abstractmethod
from collections.abc import Generator, Iterator

from torch import Tensor

from qvltrain.config import Config
from qvltrain.config.predict import PredictConfig
from qvltrain.config.schema import ValidationConfig
from qvltrain.data.batches.collate import Collator
from qvltrain.data.batches.schedule import first_fit, next_fit
from qvltrain.errors import RunFault, UserError
from qvltrain.models.inputs import MicroBatch
from qvltrain.models.network import TargetHead
from qvltrain.runtime.memory import forward_tokens
from qvltrain.runtime.runtime import Runtime
from qvltrain.tasks.predictor import Example, Predictor

# Float32 holds no more, and JSON would spell out 17.
DECIMALS = 8


class PooledPredictor(Predictor):
    def __init__(self, config: Config) -> None:
        for key, default in (("predict", PredictConfig()), ("validation", ValidationConfig())):
            if getattr(config, key) != default:
                raise UserError(f"{key}: this section is for tasks that write text, and task is {config.task}")
        super().__init__(config)

    @abstractmethod
    def pool(self, hidden: Tensor, head: Tensor) -> Tensor:
        """From the sequences' last hidden states, a row of numbers for each. A result is an example's rows, joined."""

    def run(self, runtime: Runtime, examples: Iterator[Example]) -> Generator[list[Example], None, None]:
        """While the device runs one group, the host writes the one before it and collates the next."""
        capacity = forward_tokens(self.config.batch.micro_tokens, runtime.model)
        collate = Collator(runtime.model.architecture.vision)
        running: list[Example] = []
        outputs: list[tuple[list[int], Tensor]] = []
        for group in next_fit(examples, lambda example: sum(map(len, example.sequences)), capacity):
            passes = list(_passes(group, collate, capacity))
            finished, running, outputs = self._finished(running, outputs), group, []
            for pack, batch in passes:
                batch = batch.to(runtime.device)
                outputs.append((pack, runtime.forward(batch, TargetHead(batch, self.pool))))
            if finished:
                yield finished
        yield self._finished(running, outputs)

    def _finished(self, examples: list[Example], outputs: list[tuple[list[int], Tensor]]) -> list[Example]:
        rows: dict[int, list[float]] = {}
        for pack, values in outputs:
            if not values.isfinite().all():
                raise RunFault("the model's output is not finite; check its weights, or raise trainer.precision")
            rows.update(zip(pack, values.double().round(decimals=DECIMALS).tolist()))
        in_order = (rows[number] for number in range(len(rows)))
        for example in examples:
            example.results[self.columns[0]] = [value for _ in example.sequences for value in next(in_order)]
        return examples


def _passes(group: list[Example], collate: Collator, capacity: int) -> Iterator[tuple[list[int], MicroBatch]]:
    """Each with the numbers of its sequences. There are several only where one row's documents do not fit in one."""
    sequences = [sequence for example in group for sequence in example.sequences]
    keys = [(row, number) for row, example in enumerate(group) for number in range(len(example.sequences))]
    for pack in first_fit(list(map(len, sequences)), capacity):
        pack.sort()  # so that a row's documents share their query
        yield pack, collate([sequences[n] for n in pack], [keys[n] for n in pack])
