"""The teacher, as a runtime of its own beside the student's."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from qvltrain.config import Config
from qvltrain.errors import UserError
from qvltrain.models.blueprint import Blueprint
from qvltrain.models.inputs import MicroBatch
from qvltrain.models.network import TargetHead
from qvltrain.models.teacher import check_pictures, teacher_blueprint
from qvltrain.parallel.sizing import teacher_layout
from qvltrain.runtime.runtime import Runtime
from qvltrain.tasks.distill.spec import teacher_of


def check_teacher(config: Config, student: Blueprint, has_pictures: bool) -> None:
    """Refuse a teacher that cannot read the student's passes. No weight is fetched."""
    teacher, sequence = teacher_of(config.settings), config.parallel.sequence
    blueprint = teacher_blueprint(teacher, student)
    if has_pictures and student.architecture.vision is not None:
        check_pictures(teacher, blueprint, student.architecture.vision)
    for mixer in blueprint.skeleton.language.mixers():
        if mixer.heads % sequence:
            raise UserError(f"parallel.sequence: {sequence} does not divide the teacher's {mixer.heads} query heads")


class TeacherRuntime(Runtime):
    def __init__(self, student: Runtime, has_pictures: bool) -> None:
        teacher = teacher_of(student.config.settings)
        placement = dataclasses.replace(student.placement, layout=teacher_layout(teacher, student.placement.layout))
        super().__init__(student.config, teacher_blueprint(teacher, student.blueprint), placement)
        self.has_pictures = has_pictures
        self.fingerprint = self.blueprint.source.fingerprint + (self.blueprint.adapter_fingerprint or "")
        model: Any = self.model.eval()
        if self.engine.sharded:
            # The head lies in FSDP2's root, which only a backward pass would free. So it is lasting memory.
            model.unshard()

    @torch.no_grad()
    def states_and_head(self, batch: MicroBatch) -> tuple[Tensor, Tensor]:
        """The targets' final hidden states, and the output matrix that makes logits of them."""
        if not self.has_pictures:
            # A sharded student's stand-in picture need not suit this tower, if there is one.
            batch = dataclasses.replace(batch, pictures=None)
        return self.forward(batch, TargetHead(batch, lambda hidden, head: (hidden, head.detach())))
