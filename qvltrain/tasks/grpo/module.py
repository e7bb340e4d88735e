"""Group-relative policy optimisation."""

import contextlib
import dataclasses
import functools
import logging
import os
import time
from collections.abc import Iterable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from qvltrain.data.batches.schedule import Schedule
from qvltrain.data.batches.steps import Step
from qvltrain.data.batches.unread import describe_unread
from qvltrain.errors import RunFault, UserError
from qvltrain.generation.choice import check_rollout_settings, create_rollout_engine
from qvltrain.generation.engine import EngineUnavailable, RolloutEngine
from qvltrain.generation.episodes.turns import Turns
from qvltrain.generation.rewards.builtin import accuracy, has_math_verify
from qvltrain.generation.rewards.scorer import Scorer
from qvltrain.generation.sampling import Sampling
from qvltrain.generation.user_code import UserCode, UserCodeError
from qvltrain.models.inputs import MicroBatch
from qvltrain.models.network import TargetHead
from qvltrain.models.picture_cache import PictureCache
from qvltrain.runtime.reference import Reference
from qvltrain.tasks.grpo.completions_log import append_records, drop_steps_after
from qvltrain.tasks.grpo.lookup import Lookup
from qvltrain.tasks.grpo.loss import policy_terms
from qvltrain.tasks.grpo.passes import Passes, sequence_mean, stored_trajectories
from qvltrain.tasks.grpo.rollouts import (
    SPARE,
    TRAINING,
    VALIDATION,
    Group,
    Rollouts,
    records,
    replace_flat_groups,
    statistics,
)
from qvltrain.tasks.grpo.rows import PromptSteps, remembering
from qvltrain.training.callbacks.defaults import count_empty_step, save_now
from qvltrain.training.datamodule import DataModule
from qvltrain.training.generations import write_generations
from qvltrain.training.module import StepModule
from qvltrain.training.tally import Tally
from qvltrain_kernels.cross_entropy import token_losses

COMPLETIONS, VAL_COMPLETIONS = "completions.jsonl", "val-completions.jsonl"
REFERENCE_WARNING = (
    "The KL term pulls towards model.path without model.adapter. For a new run, set grpo.reference=start to stay near "
    "the adapter, or grpo.reference=base if this is meant"
)


class GRPOModule(StepModule):
    """A rollout samples and scores completions for one batch of prompts; `num_iterations` steps then train on it."""

    task = "grpo"
    steps: PromptSteps
    rollouts: Rollouts | None = None
    reference: Reference | None = None
    passes: Passes | None = None
    picture_cache: PictureCache | None = None

    def create_rollout_engine(self) -> RolloutEngine:
        """Override this to sample with an engine of your own."""
        second_model = None if self.reference is None else self.reference.second_model
        return create_rollout_engine(self.config, self.engine, self.blueprint, second_model, _longest_prompt(self.data))

    # Set-up.

    @functools.cached_property
    def lookup(self) -> Lookup:
        # The user's files may change the working directory as they load.
        with contextlib.chdir(os.getcwd()):
            return Lookup(self.config)

    def __getstate__(self) -> dict[str, Any]:
        # A spawned rank runs the user's files itself.
        return {name: value for name, value in super().__getstate__().items() if name != "lookup"}

    def check_data(self, data: DataModule) -> None:
        if self.config.generation.replays_routing and self.blueprint.architecture.text.mixture is None:
            raise UserError("grpo.router_replay_mode: this model is no mixture of experts")

    def check_resources(self, data: DataModule) -> None:
        check_rollout_settings(self.config, _longest_prompt(data))
        for index, key in zip(data.indexes, ("data.train", "data.val")):
            self.lookup.check_columns(map(index.read, index.searched_rows()), key)

    def plan_steps(self) -> None:
        super().plan_steps()
        data = self.data
        data.train_steps = self.steps = PromptSteps(
            data.train_steps, self.flop_counter, self.config.settings.num_iterations
        )
        data.val_steps = data.val_steps and PromptSteps(data.val_steps, self.flop_counter)
        # Dynamic sampling walks through the rows in an order of its own, so that it does not move the steps' rows.
        spare = Schedule(self.steps.schedule.row_tokens, self.config.batch, self.config.seed ^ 1)
        self.spare_steps = PromptSteps(self.steps, self.flop_counter, schedule=spare)

    def setup_task(self, training: bool) -> None:
        self.spare_cursor = 0
        self.stored_rollout: dict[str, Any] | None = None
        self.passes = None
        train, val = self.data.indexes
        for remark in describe_unread(train.unread + val.unread, self.lookup.reads):
            self.announce("%s", remark, level=logging.WARNING)
        if training:
            for remark in self.config.settings.idle_keys():
                self.announce("%s", remark, level=logging.WARNING)
            for name in (COMPLETIONS, VAL_COMPLETIONS):
                self.mesh.on_first(functools.partial(drop_steps_after, self.run.folder.path / name, self.step))
        if training and self.config.needs.reference:
            self.reference = Reference(self.runtime, with_adapter=self.config.settings.reference == "start")
            if self.config.model.adapter is not None and self.config.settings.reference is None:
                self.announce(REFERENCE_WARNING, level=logging.WARNING)
        self._open_rollouts()

    def _open_rollouts(self) -> Rollouts:
        """Built on first use in each of the Trainer's runs, since `teardown` closes the engine."""
        if self.rollouts is None:
            grpo, template = self.config.settings, self.data.encoder.template
            user_code = UserCode(grpo.reward_timeout)
            columns = self.lookup.all_columns(self.data.indexes, self.mesh)
            with contextlib.chdir(os.getcwd()):
                scorer = Scorer(self.lookup.rewards(template.tokenizer.folder, columns), user_code)
                scheduler = self.lookup.scheduler(template.tokenizer.folder)
            sampling = Sampling(
                grpo.max_completion_length, tuple(template.stop_ids), grpo.temperature, grpo.top_k, grpo.top_p,
                keeps_picks=self.config.generation.replays_routing,
            )  # fmt: skip
            turns = Turns(sampling, grpo.max_turns, template, self.create_rollout_engine(), scheduler, user_code)
            self.rollouts = Rollouts(self.config, self.mesh, template, turns, scorer)
            self.reward_names = [reward.name for reward in scorer.rewards]
            self.announce("Rollout: %s engine; rewards: %s", turns.engine.name, ", ".join(self.reward_names))
            if accuracy in self.lookup.found and not has_math_verify():
                self.announce("The reward accuracy compares text only; install math-verify to compare mathematics too")
        return self.rollouts

    def _close_rollouts(self) -> None:
        if self.rollouts is not None:
            rollouts, self.rollouts = self.rollouts, None
            rollouts.release()
            rollouts.engine.close()
            rollouts.scorer.user_code.close()

    def teardown(self, stage: str) -> None:
        self._close_rollouts()
        super().teardown(stage)

    def training_state(self) -> dict[str, Any]:
        rollout = self.stored_rollout if self.passes is None else self.passes.to_json()
        return super().training_state() | {"spare_cursor": self.spare_cursor, "rollout": rollout}

    def restore_training_state(self, state: dict[str, Any]) -> None:
        super().restore_training_state(state)
        self.spare_cursor, self.stored_rollout = state["spare_cursor"], state["rollout"]

    # Rollout.

    def prepare_step(self, step: Step) -> Step:
        self._open_rollouts().seconds.clear()
        self.counts: dict[str, float] = {}
        if self.passes is None:
            self.picture_cache = self.runtime.new_picture_cache()
        self._use_picture_cache(self.picture_cache)
        groups = None
        if self.steps.starts_batch(step.number):
            with self._saving_on_failure():
                groups = self._roll_out(step)
        self.training_start = time.perf_counter()
        if self.passes is None:
            self.passes = self._plan_passes(self._stored_groups() if groups is None else groups)
        if groups is not None:
            lines = records(groups, self.reward_names, self.steps.index)
            advantages = self.passes.advantages.ravel().tolist()
            self._log_completions(COMPLETIONS, step.number, (a | {"advantage": b} for a, b in zip(lines, advantages)))
        return dataclasses.replace(step, tokens=self.passes.tokens, labels=self.passes.labels, flops=self.passes.flops)

    def _roll_out(self, step: Step) -> list[Group]:
        grpo, rollouts, index = self.config.settings, self._open_rollouts(), self.steps.index
        rollouts.sync()
        groups = rollouts.groups(step, index, TRAINING, self._trainer_state())
        cursor = self.spare_cursor

        def draw() -> list[Group]:
            nonlocal cursor
            cursor += 1
            spare, _ = self.bad_rows.settle(self.spare_steps.build(cursor), self.spare_steps)
            return rollouts.groups(spare, index, SPARE, self._trainer_state())

        if grpo.dynamic_sample:
            groups, self.counts["resampled_groups"] = replace_flat_groups(groups, draw, grpo.max_resample_times)
        following = step.number + self.steps.repeats
        if not (samples_ahead := grpo.rollout.asynchronous and following <= self.total_steps):
            rollouts.release()
        if failed := sum(not group.sound for group in groups):
            self.counts["skipped_groups"] = failed
        # A step without rows has been counted already.
        if failed == len(groups) and len(step.rows):
            faults = (one.fault for group in groups for one in group.trajectories if one.fault)
            count_empty_step(self.trainer, self.run, f"{next(faults, 'no row loaded')}. No prompt was scored")
        # Only now: a checkpoint after a failure above must not have moved on.
        self.spare_cursor = cursor
        if samples_ahead:
            rollouts.start_ahead(self.bad_rows.settle(self.steps.build(following), self.steps)[0], index)
        return groups

    def _trainer_state(self) -> SimpleNamespace:
        steps = self.total_steps or self.step
        return SimpleNamespace(global_step=self.step, max_steps=steps, epoch=self.trainer.current_epoch)

    @contextlib.contextmanager
    def _saving_on_failure(self) -> Iterator[None]:
        """These errors reach all ranks together, and leave the policy as it was after the last step."""
        try:
            yield
        except (UserError, RunFault) as error:
            # An engine may have moved the policy off the device.
            self._close_rollouts()
            wanted = self.config.checkpoint.enabled and self.step and self.trainer.state.fn == "fit"
            if not (wanted and isinstance(error, EngineUnavailable | UserCodeError)):
                raise
            saved = save_now(self.trainer, self.run)
            raise type(error)(f"{error}. Step {saved} is saved; the same command goes on from there") from None

    def _log_completions(self, name: str, step: int, lines: Iterable[dict[str, Any]]) -> None:
        if self.config.settings.log_completions:
            path = self.run.folder.path / name
            self.mesh.on_first(lambda: append_records(path, ({"step": step} | line for line in lines)))

    # Training.

    def _use_picture_cache(self, cache: PictureCache | None) -> None:
        self.model.picture_cache = cache
        if self.reference is not None:
            self.reference.use_picture_cache(cache)

    def _stored_groups(self) -> list[Group]:
        assert self.stored_rollout is not None
        index, weights = self.steps.index, self.config.settings.reward_weights
        return [
            Group.of(remembering(index.encode(group[0].row, self.steps.encoder)[0]), group, weights)
            for group in stored_trajectories(self.stored_rollout)
        ]

    def _plan_passes(self, groups: list[Group]) -> Passes:
        passes = Passes(groups, self.config.settings, self.steps, self.flop_counter, self.mesh)
        if self.stored_rollout is not None:
            passes.restore_old(self.stored_rollout)
            self.stored_rollout = None
        passes.collate(pin=self.engine.device.type == "cuda")
        if self.reference is not None:
            for batch, fixed in zip(passes.batches, passes.fixed):
                # It routes by its own routers.
                batch = dataclasses.replace(batch, picks=None).to(self.engine.device)
                fixed["reference"] = self.reference.forward(batch, self._log_probs(batch))
        return passes

    def _log_probs(self, batch: MicroBatch) -> TargetHead:
        labels, temperature = batch.targets.label, self.config.settings.temperature
        return TargetHead(batch, lambda hidden, head: -token_losses(hidden, head, labels, temperature))

    def training_batches(self, step: Step) -> Sequence[MicroBatch]:
        assert self.passes is not None
        return self.passes.batches

    def run_step(self, step: Step, tally: Tally) -> None:
        passes = self.passes
        assert passes is not None
        tally.passed_over = not any(group.sound for group in passes.groups)
        for number, (batch, fixed) in enumerate(zip(passes.batches, passes.fixed), start=1):
            batch = batch.to(self.engine.device)
            log_probs = self.forward_pass(batch, self._log_probs(batch))
            if "old" not in fixed:
                # Before a rollout's first update the old policy is this one, which saves a pass.
                fixed["old"] = batch.targets.values.get("old", log_probs.detach())
            self.backward_pass(self._share(batch, log_probs, fixed, tally), last=number == len(passes.batches))
            tally.local_tokens += batch.local_tokens
        if self.mesh.rank == 0:
            tally.add("loss", 0.0, 1)
            for entry in statistics(passes.groups, self.reward_names):
                tally.add(*entry)

    def _share(self, batch: MicroBatch, log_probs: Tensor, fixed: dict[str, Tensor], tally: Tally) -> Tensor:
        # A pass without sequences has no values.
        values = dict.fromkeys(("sampled", "advantage", "weight"), fixed["old"]) | batch.targets.values | fixed
        # A token that a scheduler wrote, and asked to train on, was never sampled.
        unsampled = values["sampled"].isnan()
        values["sampled"] = torch.where(unsampled, values["old"], values["sampled"])
        terms = policy_terms(log_probs, values, sequence_mean(batch, self.mesh), self.config.settings)
        share = (terms.loss * values["weight"]).sum()

        tally.add("loss", share, 0)
        tally.watch(batch, terms.loss)
        tally.add("rollout/logprob_gap", (values["old"] - values["sampled"]).abs().sum(), (~unsampled).sum())
        counted = values["weight"] > 0
        for name, term in {"kl": terms.kl, "clipped": terms.clipped, "rollout/correction": terms.correction}.items():
            if term is not None:
                tally.add(name, (term.detach() * counted).sum(), counted.sum())
        return share

    def finish_step(self, step: Step) -> dict[str, float]:
        if self.steps.starts_batch(step.number + 1):
            self.passes = self.picture_cache = None
        self._use_picture_cache(None)
        seconds = {**dict.fromkeys(("sync", "rollout", "reward"), 0.0), **self._open_rollouts().seconds}
        seconds["train"] = time.perf_counter() - self.training_start
        return self.counts | {f"time/{name}": value for name, value in seconds.items()}

    # Validation.

    def evaluate_step(self, step: Step, tally: Tally) -> None:
        rollouts, index = self._open_rollouts(), self.data.indexes[1]
        with self._saving_on_failure():
            if step.number == 1:
                rollouts.sync()
            groups = rollouts.groups(step, index, VALIDATION, self._trainer_state())
        lines = records(groups, self.reward_names, index)
        if self.trainer.state.fn == "fit":
            self._log_completions(VAL_COMPLETIONS, self.step, lines)
        elif self.config.settings.log_completions and self.mesh.rank == 0:
            write_generations(self.run, False, step, lines)
        for entry in statistics(groups, self.reward_names) if self.mesh.rank == 0 else ():
            tally.add(*entry)

    def finish_validation(self) -> dict[str, float]:
        self._open_rollouts().release()
        return {}


def _longest_prompt(data: DataModule) -> int:
    return max(int(index.sequences["tokens"].max(initial=0)) for index in data.indexes)
