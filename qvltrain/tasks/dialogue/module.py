"""What SFT and distillation share: weighted token losses, and validation by generated answers."""

import contextlib
import functools
import logging
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any, cast

from torch import Tensor

from qvltrain.data.batches.steps import Step
from qvltrain.data.batches.unread import describe_unread
from qvltrain.errors import RowError, UserError
from qvltrain.generation.engine import EngineUnavailable
from qvltrain.generation.generate import Generator, Request
from qvltrain.generation.metrics import Metrics
from qvltrain.generation.questions import Question
from qvltrain.generation.rewards.lookup import short_name
from qvltrain.generation.sampling import Sampling
from qvltrain.generation.user_code import UserCodeError
from qvltrain.models.inputs import MicroBatch, Targets
from qvltrain.models.network import Network
from qvltrain.tasks.dialogue.rows import DialogueEncoder, require_metric_columns
from qvltrain.training.callbacks.best import require_logged
from qvltrain.training.callbacks.defaults import save_now
from qvltrain.training.channels import channel_weights, tally_channels
from qvltrain.training.datamodule import DataModule
from qvltrain.training.generations import write_generations
from qvltrain.training.module import StepModule
from qvltrain.training.tally import Tally


class DialogueModule(StepModule):
    """The task's section has `channel_weights`, and its rows come from a `DialogueEncoder`."""

    @property
    def encoder(self) -> DialogueEncoder:
        return cast(DialogueEncoder, self.data.encoder)

    @functools.cached_property
    def _metrics(self) -> Metrics:
        return Metrics(self.config)

    def __getstate__(self) -> dict[str, Any]:
        # A spawned rank runs the user's files itself.
        return {name: value for name, value in super().__getstate__().items() if name != "_metrics"}

    def metric_names(self) -> tuple[str, ...]:
        """Beside the loss and `validation.metrics`. These are not logged for each channel."""
        return ()

    def check_data(self, data: DataModule) -> None:
        self.channel_weights = channel_weights(
            self.config.settings.channel_weights, data.channels, f"{self.task}.channel_weights"
        )

    def check_resources(self, data: DataModule) -> None:
        if self.config.validation.generate:
            held_out = data.indexes[1]
            require_metric_columns(self._metrics, map(held_out.read, held_out.searched_rows()))

    def check_monitor(self, metric: str, channels: list[str | None]) -> None:
        settings = self.config.validation
        scored = list(map(short_name, settings.metrics))
        if metric.split("/")[1] in scored and not settings.generate:
            raise UserError(f"checkpoint.monitor: {metric} needs validation.generate=true")
        names = [f"val/{name}" for name in ["loss", *scored * settings.generate]]
        names += [f"{name}/{one}" for name in names for one in channels if one is not None]
        require_logged(metric, names + [f"val/{name}" for name in self.metric_names()])

    def setup_task(self, training: bool) -> None:
        self.channel_weights = self.channel_weights.to(self.engine.device)
        if self.config.validation.generate:
            unread = [one for index in self.data.indexes for one in index.unread]
            for remark in describe_unread(unread, functools.partial(self.encoder.metrics_read, self._metrics)):
                self.announce("%s", remark, level=logging.WARNING)

    def teardown(self, stage: str) -> None:
        if self.config.validation.generate:
            self._metrics.close()
        super().teardown(stage)

    def token_weights(self, targets: Targets) -> Tensor:
        return targets.weight * self.channel_weights[targets.channel]

    def tally_losses(self, tally: Tally, batch: MicroBatch, total: Tensor, losses: Tensor) -> None:
        """`total` is the sum of `token_weights` × `losses`."""
        tally.add("loss", total, len(losses))
        tally.watch(batch, losses)
        tally_channels(tally, losses * batch.targets.weight, batch.targets.channel, self.data.channels)

    @contextlib.contextmanager
    def saving_on_failure(self) -> Iterator[None]:
        """These errors reach all ranks together, and leave the model as it was after the last step."""
        try:
            yield
        except (UserCodeError, EngineUnavailable) as error:
            if not (self.config.checkpoint.enabled and self.step and self.trainer.state.fn == "fit"):
                raise
            saved = save_now(self.trainer, self.run)
            raise type(error)(f"{error}. Step {saved} is saved; the same command goes on from there") from None

    def evaluate_step(self, step: Step, tally: Tally) -> None:
        self.run_step(step, tally)
        if not self.config.validation.generate:
            return
        with self.engine.unsharded() as model:
            shares = self.mesh.together(functools.partial(self._generate_answers, step, model))
        answers = dict(sorted(answer for share in shares for answer in share))
        with self.saving_on_failure():
            self.mesh.on_first(lambda: self._score_answers(step, answers, tally))

    def _question(self, row: int) -> Question:
        return self.encoder.question(self.data.indexes[1].read(row))

    def _generate_answers(self, step: Step, model: Network) -> list[tuple[int, list[int]]]:
        """This rank's rows, each with the tokens that greedy decoding gives in place of its last answer."""
        template, requests = self.encoder.template, []
        for row in list(step.sequences)[self.mesh.sequence_rank :: self.mesh.sequence_size]:
            try:
                requests.append(Request(self._question(row).tokens(template), row=row))
            except RowError as error:
                raise UserError(f"validation.generate: {self.data.indexes[1].file_and_line(row)}: {error}") from None
        sampling = Sampling(self.config.validation.max_new_tokens, tuple(template.stop_ids), temperature=0.0)
        completions = Generator(model, self.config.batch.micro_tokens).generate(requests, sampling)
        return [(request.row, completion.ids) for request, (completion,) in zip(requests, completions)]

    def _score_answers(self, step: Step, answers: dict[int, list[int]], tally: Tally) -> None:
        template, index, metrics = self.encoder.template, self.data.indexes[1], self._metrics
        questions = {row: self._question(row) for row in answers}
        samples = [questions[row].sample(template, index.file_and_line(row), ids) for row, ids in answers.items()]
        state = SimpleNamespace(
            global_step=self.step, max_steps=self.total_steps or self.step, epoch=self.trainer.current_epoch
        )
        metrics.score(samples, template.tokenizer.folder, state)
        lines = []
        for question, sample in zip(questions.values(), samples):
            for entry in metrics.sums(sample, question.prompt.channel):
                tally.add(*entry)
            scores = dict(zip(metrics.labels, sample.rewards))
            lines.append({"row": sample.place, "response": sample.text, "labels": question.answer, "metrics": scores})
        write_generations(self.run, self.trainer.state.fn == "fit", step, lines)
