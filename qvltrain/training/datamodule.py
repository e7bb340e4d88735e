"""The Lightning data module of every task."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import lightning as L
from torch.utils.data import DataLoader

from qvltrain.config import ConfigSource, load_config
from qvltrain.data.batches.collate import Collator
from qvltrain.data.batches.index import Index, load_indexes
from qvltrain.data.batches.loader import step_loader
from qvltrain.data.batches.steps import Step, StepBuilder, schedule_of
from qvltrain.data.batches.worker_signals import stop_workers
from qvltrain.data.chat.encoder import RowEncoder, encoder_for
from qvltrain.errors import UserError
from qvltrain.models.flops import FlopCounter
from qvltrain.runtime.memory import PASS_TOKENS


class DataModule(L.LightningDataModule):
    """Reads `data` and `batch` from the same config as the task's module. One batch is one whole optimiser step."""

    def __init__(self, config: ConfigSource, overrides: Sequence[str] = ()) -> None:
        super().__init__()
        self.config = load_config(config, overrides)
        self.config.write_demo()
        self.train_steps: StepBuilder
        self.val_steps: StepBuilder | None = None
        self.remaining = range(0)  # The step numbers still to train; the module sets them.
        self._stream: EpochStream | None = None

    @functools.cached_property
    def encoder(self) -> RowEncoder:
        return encoder_for(self.config)

    @functools.cached_property
    def indexes(self) -> tuple[Index, Index]:
        """The training rows and the validation rows. The first use reads and checks them all."""
        return load_indexes(self.encoder)

    @functools.cached_property
    def channels(self) -> list[str | None]:
        """Rows without a channel come first."""
        return [None, *sorted({name for index in self.indexes for name in index.channels if name is not None})]

    def rows_for(self, training: bool) -> Index:
        return self.indexes[0 if training else 1]

    def plan_steps(
        self,
        flop_counter: FlopCounter,
        data_rank: int = 0,
        data_size: int = 1,
        sequence_rank: int = 0,
        sequence_size: int = 1,
        always_pictures: bool = False,
        auto_tokens: int = PASS_TOKENS[0],
    ) -> None:
        """`auto_tokens` is what `batch.micro_tokens: auto` stands for."""
        setting = self.config.batch.micro_tokens
        layout = data_rank, data_size, auto_tokens if setting == "auto" else setting
        vision = self.encoder.template.architecture.vision
        collator = Collator(vision, self.channels, sequence_rank, sequence_size, always_pictures)

        def builder(index: Index, training: bool) -> StepBuilder:
            schedule = schedule_of(index, self.config, training)
            return StepBuilder(index, schedule, self.encoder, collator, flop_counter, *layout)

        train, val = self.indexes
        self.train_steps = builder(train, training=True)
        self.val_steps = builder(val, training=False) if len(val) else None

    def train_dataloader(self) -> "EpochStream":
        self._stop_workers()
        self._stream = EpochStream(self._loader(self.train_steps, self.remaining))
        return self._stream

    def val_dataloader(self) -> DataLoader | list:
        if self.val_steps is None:
            return []
        return self._loader(self.val_steps, range(1, self.val_steps.schedule.total_steps(-1, 1) + 1))

    def transfer_batch_to_device(self, batch: Any, device: Any, dataloader_idx: int) -> Any:
        # A step stays on the host; its micro-batches move one at a time.
        return batch

    def teardown(self, stage: str) -> None:
        self._stop_workers()

    def on_exception(self, exception: BaseException) -> None:
        self._stop_workers()

    def _stop_workers(self) -> None:
        if self._stream is not None:
            self._stream.close()
            self._stream = None

    def _loader(self, builder: Any, numbers: range) -> DataLoader:
        if self.trainer is None:
            raise UserError("qvltrain.DataModule yields batches only inside a Trainer, with a qvltrain module")
        on_gpu = self.trainer.strategy.root_device.type == "cuda"
        return step_loader(builder, numbers, self.config.data, on_gpu, self.trainer.num_devices)


class EpochStream:
    """Hands Lightning one epoch per iteration, from a single loader whose workers run on across epochs."""

    def __init__(self, loader: DataLoader) -> None:
        self.loader, self.left = loader, len(loader)
        self.steps: Iterator[Step] | None = None

    def __iter__(self) -> Iterator[Step]:
        if self.steps is None:
            self.steps = iter(self.loader)
        # Asked for more than it has, a loader would stop its workers, and Lightning asks before the last step.
        for step in itertools.islice(self.steps, self.left):
            self.left -= 1
            yield step
            if step.ends_epoch:
                return

    def close(self) -> None:
        """Left to the cycle collector, the queues would close first, and each worker would hold it up for 5 seconds."""
        if self.steps is not None and self.loader.num_workers:
            stop_workers(self.steps)
        self.steps = None
