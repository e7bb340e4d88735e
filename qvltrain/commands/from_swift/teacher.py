"""The teacher of ms-swift's GKD."""

from qvltrain.commands.from_swift.draft import Draft
from qvltrain.commands.from_swift.models import check_loadable
from qvltrain.commands.from_swift.values import texts
from qvltrain.errors import UserError

SHARDS_WEIGHTS = {
    **dict.fromkeys(("zero0", "zero1", "zero2", "zero2_offload"), False),
    **dict.fromkeys(("zero3", "zero3_offload"), True),
}


def map_teacher(draft: Draft) -> None:
    """Call it once the student's quantisation is mapped."""
    job = draft.job
    if job.get("teacher_model") is None:
        raise UserError(
            f"{job.place}: the command has no --teacher_model; a teacher on a server, "
            "and a model that teaches itself as it trains, are unsupported"
        )
    draft.copy("teacher_model", "distill.teacher")
    check_loadable(draft, "teacher_model")
    if adapters := job.get("teacher_adapters", texts):
        draft.set("distill.teacher_adapter", adapters[0], "teacher_adapters")
        if len(adapters) > 1:
            draft.refuse("teacher_adapters", "one adapter is used: the first")
    if "model.quantize" in draft.values:
        draft.set("distill.teacher_quantize", "nf4", "quant_method", "ms-swift quantises the teacher too.")
    if "teacher_deepspeed" in job.given:
        sharded = draft.choose("teacher_deepspeed", SHARDS_WEIGHTS, "zero3")
        draft.set("distill.teacher_sharded", sharded, "teacher_deepspeed")
        if job.get("teacher_deepspeed") == "zero3_offload" and draft.values.get("parallel.offload") != "all":
            draft.refuse("teacher_deepspeed", "zero3 stands in; the teacher is offloaded with parallel.offload: all")
