"""Generalised knowledge distillation: the student matches a teacher's next-token distributions."""

import functools
import logging
import time
from typing import Any

from torch import Tensor

from qvltrain.data.batches.steps import Step
from qvltrain.errors import UserError
from qvltrain.generation.choice import check_rollout_settings, create_rollout_engine
from qvltrain.generation.engine import RolloutEngine
from qvltrain.generation.sampling import Sampling
from qvltrain.models.inputs import MicroBatch
from qvltrain.models.network import TargetHead
from qvltrain.models.teacher import check_weights, teacher_blueprint
from qvltrain.tasks.dialogue.module import DialogueModule
from qvltrain.tasks.distill.samples import SampledSteps
from qvltrain.tasks.distill.spec import teacher_of
from qvltrain.tasks.distill.teacher import TeacherRuntime, check_teacher
from qvltrain.training.datamodule import DataModule
from qvltrain.training.tally import Tally
from qvltrain_kernels.divergence import Divergence, weighted_divergence


class DistillModule(DialogueModule):
    """The step's loss is Σ weight × divergence, over the number of answer tokens on all ranks."""

    task = "distill"
    teacher: TeacherRuntime
    val_steps: SampledSteps | None
    on_policy: bool  # Whether the step under way, of training or validation, has the student's samples.
    sample_metrics: dict[str, float]
    rollout_engine: RolloutEngine | None = None

    def create_rollout_engine(self) -> RolloutEngine:
        """Override this to sample with an engine of your own."""
        longest = _longest_row(self.data)
        return create_rollout_engine(self.config, self.engine, self.blueprint, self.teacher.engine, longest)

    # Set-up.

    def metric_names(self) -> tuple[str, ...]:
        return ("divergence",)

    def check_data(self, data: DataModule) -> None:
        super().check_data(data)
        check_teacher(self.config, self.blueprint, _has_pictures(data))

    def check_resources(self, data: DataModule) -> None:
        super().check_resources(data)
        if self.config.needs.generation:
            check_rollout_settings(self.config, _longest_row(data))
        teacher = teacher_of(self.config.settings)
        check_weights(teacher, teacher_blueprint(teacher, self.blueprint))

    def plan_steps(self) -> None:
        super().plan_steps()
        data = self.data
        data.train_steps = self.train_steps = SampledSteps(data.train_steps, self.flop_counter, training=True)
        self.val_steps = SampledSteps(data.val_steps, self.flop_counter, training=False) if data.val_steps else None
        data.val_steps = self.val_steps
        if self.config.settings.teacher_sharded is True and _has_pictures(data):
            # Every rank must run a sharded tower in every pass. Validation has the same collator.
            self.train_steps.collator.always_pictures = True

    def setup_task(self, training: bool) -> None:
        super().setup_task(training)
        self.teacher = teacher = TeacherRuntime(self.runtime, _has_pictures(self.data))
        self.announce("Teacher: %s; %s", teacher.placement.layout, teacher.blueprint.describe())
        remarks = [
            warning.replace("model.adapter", "distill.teacher_adapter") for warning in teacher.blueprint.warnings
        ]
        for remark in remarks + self.config.settings.idle_keys():
            self.announce("%s", remark, level=logging.WARNING)
        if training and self.config.needs.generation:
            # Now, so that the passes' budget knows of its memory.
            self._open_rollout_engine()

    def _open_rollout_engine(self) -> RolloutEngine:
        if self.rollout_engine is None:
            self.rollout_engine = self.create_rollout_engine()
            self.announce("Rollout: %s engine", self.rollout_engine.name)
        return self.rollout_engine

    def teardown(self, stage: str) -> None:
        if self.rollout_engine is not None:
            engine, self.rollout_engine = self.rollout_engine, None
            engine.close()
        super().teardown(stage)

    def training_state(self) -> dict[str, Any]:
        return super().training_state() | {"teacher": self.teacher.fingerprint}

    def restore_training_state(self, state: dict[str, Any]) -> None:
        if state["teacher"] != self.teacher.fingerprint:
            distill = self.config.settings
            raise UserError(
                f"distill.teacher: {' with '.join(filter(None, (distill.teacher, distill.teacher_adapter)))} holds "
                f"other weights than those that have taught the run in {self.config.output_dir}; for a new run, set "
                "another output_dir"
            )
        super().restore_training_state(state)

    # Steps.

    def prepare_step(self, step: Step) -> Step:
        self.on_policy, self.sample_metrics = self.train_steps.samples(step.number), {}
        if self.on_policy:
            step, self.sample_metrics = self._with_samples(step, self.train_steps)
        return step

    def _with_samples(self, step: Step, steps: SampledSteps) -> tuple[Step, dict[str, float]]:
        distill, start = self.config.settings, time.perf_counter()
        rows = [runtime.blueprint.architecture.text.vocabulary for runtime in (self.teacher, self.runtime)]
        sampling = Sampling(
            distill.max_completion_length, tuple(self.encoder.template.stop_ids), distill.temperature,
            distill.top_k, distill.top_p, banned_ids=tuple(range(*rows)),  # spare rows that the teacher lacks
        )  # fmt: skip
        with self.saving_on_failure():
            samples = steps.sample(step, self._open_rollout_engine(), sampling, self.mesh)
        step, count = steps.complete(step, samples, self.mesh), max(1, len(samples))
        return step, {
            "completion/tokens": step.labels / count,
            "completion/truncated": sum(not sample.finished for sample in samples.values()) / count,
            "time/rollout": time.perf_counter() - start,
        }

    def run_step(self, step: Step, tally: Tally) -> None:
        distill = self.config.settings
        divergence = Divergence(distill.beta, distill.temperature, 0.0 if self.on_policy else distill.sft_alpha)
        for number, batch in enumerate(step.micro_batches, start=1):
            batch = batch.to(self.engine.device)
            loss = functools.partial(self._summed_loss, batch, tally, divergence, self.teacher.states_and_head(batch))
            total = self.forward_pass(batch, TargetHead(batch, loss))
            del loss
            self.backward_pass(total / max(1, step.labels), last=number == len(step.micro_batches))
            tally.local_tokens += batch.local_tokens

    def _summed_loss(
        self, batch: MicroBatch, tally: Tally, divergence: Divergence, teacher: tuple[Tensor, Tensor],
        hidden: Tensor, head: Tensor,
    ) -> Tensor:  # fmt: skip
        weights = self.token_weights(batch.targets)
        result = weighted_divergence(hidden, head, *teacher, batch.targets.label, weights, divergence)
        self.tally_losses(tally, batch, result.total, result.losses)
        tally.add("divergence", result.divergences.sum(), len(weights))
        return result.total

    def finish_step(self, step: Step) -> dict[str, float]:
        return {"on_policy": int(self.on_policy), **self.sample_metrics}

    def evaluate_step(self, step: Step, tally: Tally) -> None:
        assert self.val_steps is not None
        self.on_policy = self.val_steps.samples(step.number)
        super().evaluate_step(self._with_samples(step, self.val_steps)[0] if self.on_policy else step, tally)


def _has_pictures(data: DataModule) -> bool:
    return any(index.sequences["patches"].any() for index in data.indexes)


def _longest_row(data: DataModule) -> int:
    return max(int(index.sequences["tokens"].max(initial=0)) for index in data.indexes)
