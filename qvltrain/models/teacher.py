"""A teacher without memory: whether it can read its student's tokens and pictures, and what it adds to a pass."""

import contextlib
import functools
from collections.abc import Iterator

import numpy as np

from qvltrain.config.schema import PARTS, ModelConfig
from qvltrain.config.tasks import Teacher
from qvltrain.errors import UserError
from qvltrain.models.block_bytes import ForwardBytes
from qvltrain.models.blueprint import Blueprint
from qvltrain.models.footprint import Footprint, RecomputePlan
from qvltrain.models.inputs import PassSize
from qvltrain.models.merging import is_added
from qvltrain.models.quantized_files import require_bitsandbytes
from qvltrain.models.shapes import VisionShape
from qvltrain.models.source import Source
from qvltrain.models.vocabulary import load_tokenizer
from qvltrain_kernels.divergence import working_bytes

# In tokens. A picture of this size shows whether two towers place patches alike.
TRIAL_PICTURE = (5, 7)


@functools.lru_cache(maxsize=4)
def teacher_blueprint(teacher: Teacher, student: Blueprint) -> Blueprint:
    """All of it is frozen. Another tokenizer than the student's is refused. No weight is fetched."""
    if not teacher.path:
        raise UserError(f"{teacher.key}: required (a model folder or a hub id)")
    kernels = {"compile": student.config.compile, "attention": student.config.attention}
    config = ModelConfig(teacher.path, list(PARTS), adapter=teacher.adapter, quantize=teacher.quantize, **kernels)  # type: ignore[arg-type]
    with _under_its_keys(teacher):
        blueprint = Blueprint(config)
        tokens = _tokens(blueprint.source)
    if (students := _tokens(student.source)) != tokens:
        number = min(number for number, _ in tokens.items() ^ students.items())
        theirs, ours = (repr(side[number]) if number in side else "no token" for side in (tokens, students))
        raise UserError(
            f"{teacher.key}: {teacher.path} has another tokenizer than the student: "
            f"id {number} is {theirs} to the teacher and {ours} to the student"
        )
    return blueprint


def check_weights(teacher: Teacher, blueprint: Blueprint) -> None:
    """Fetch the teacher's weights if need be, and compare their names and shapes with its config's."""
    with _under_its_keys(teacher):
        if blueprint.quantized:
            require_bitsandbytes("model.quantize" if teacher.quantize else "model.path")
        blueprint.source.check({name: shape for name, shape in blueprint.shapes.items() if not is_added(name)})


def check_pictures(teacher: Teacher, blueprint: Blueprint, student: VisionShape) -> None:
    """The teacher gets the student's patches and tokens, so it must cut and place pictures in the same way."""
    vision = blueprint.architecture.vision
    if vision is None:
        raise UserError(f"{teacher.key}: {teacher.path} is a text-only model, but the rows have pictures or video")
    theirs, ours = _conventions(vision), _conventions(student)
    for name in ours | theirs:
        if not np.array_equal(theirs.get(name, ()), ours.get(name, ())):
            values = f"is {theirs[name]}, not {ours[name]}" if np.isscalar(ours.get(name)) else "differs"
            raise UserError(
                f"{teacher.key}: {teacher.path} has another picture geometry than the student: {name} {values}"
            )


def _conventions(vision: VisionShape) -> dict[str, int | str | np.ndarray]:
    return {
        "the patch size": vision.patch,
        "the merge size": vision.merge,
        "the temporal patch size": vision.frames_per_patch,
        "the timestamp": repr(vision.timestamp(1.5)),
        "the rate of time in a clip": repr(vision.positions_per_second),
        **{f"the patches' {name}": values for name, values in vision.geometry(*TRIAL_PICTURE).items()},
    }


def _tokens(source: Source) -> dict[int, str]:
    vocabulary = load_tokenizer(source.folder, source.architecture.new_tokens).get_vocab()
    return {number: token for token, number in vocabulary.items()}


@contextlib.contextmanager
def _under_its_keys(teacher: Teacher) -> Iterator[None]:
    """The code that loads models names the keys of the `model` section."""
    try:
        yield
    except UserError as error:
        message = str(error).replace("model.path", teacher.key)
        for name in ("adapter", "quantize"):
            message = message.replace(f"model.{name}", f"{teacher.key}_{name}")
        raise UserError(message) from None


class StudentFootprint(Footprint):
    """The teacher's pass comes first, and leaves its targets' hidden states. The head holds both models' logits."""

    def __init__(
        self, student: Blueprint, teacher: Blueprint, element_size: int, sequence_size: int, expert_parallel: bool
    ) -> None:
        super().__init__(student, element_size, True, sequence_size, expert_parallel)
        self.teacher = ForwardBytes(teacher.skeleton, element_size)
        self.teacher_width = teacher.architecture.text.hidden

    def peak(self, size: PassSize, plan: RecomputePlan, targets: int | None = None) -> float:
        return max(super().peak(size, plan, targets), self.teacher.peak(size))

    def forward_peak(self, size: PassSize) -> float:
        return max(super().forward_peak(size), self.teacher.peak(size))

    def _logits(self, targets: int, head_trains: bool) -> float:
        states = targets * self.teacher_width * self.element_size
        return states + working_bytes(targets, self.text.vocabulary, self.element_size, head_trains)
