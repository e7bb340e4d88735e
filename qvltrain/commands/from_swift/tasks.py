"""Each task's own settings, and its batch."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import get_args

from qvltrain.commands.from_swift.draft import Draft
from qvltrain.commands.from_swift.teacher import map_teacher
from qvltrain.commands.from_swift.values import boolean, count, integer, number, texts
from qvltrain.config.data import DataConfig
from qvltrain.errors import UserError
from qvltrain.tasks.dpo.spec import LossType

REFERENCE_FREE = ("simpo", "orpo", "cpo")
RLHF_TYPES = {"grpo": "grpo", "dpo": "dpo", **dict.fromkeys(REFERENCE_FREE, "dpo"), "kto": "kto", "gkd": "distill"}
DPO_LOSSES = [name for name in get_args(LossType) if name not in REFERENCE_FREE]
EMBEDDING_LOSSES = ("infonce", "cosine_similarity", "contrastive", "online_contrastive")
POLICY_LOSSES = ("grpo", "bnpo", "dr_grpo", "dapo", "cispo")
MISSING_REWARDS = ("cosine", "math", "react_format", "toolbench")
BATCH = "per_device_train_batch_size gradient_accumulation_steps"


@dataclass(frozen=True)
class SwiftTask:
    """How one of ms-swift's tasks is mapped, and where its defaults depart from the others'."""

    map_settings: Callable[[Draft, int], set[str]]
    truncation: str = "delete"
    shuffle_flags: tuple[str, ...] = ("dataset_shuffle", "train_dataloader_shuffle")
    image_max_tokens: int | None = None
    short_videos: bool = False
    dropout: bool = True


def map_task(draft: Draft) -> SwiftTask:
    job = draft.job
    if job.verb == "rlhf":
        if (kind := job.get("rlhf_type", default="dpo")) not in RLHF_TYPES:
            raise UserError(f"{job.place}: --rlhf_type {kind} is unsupported; supported are {', '.join(RLHF_TYPES)}")
        draft.set("task", RLHF_TYPES[kind], "rlhf_type")
        return SWIFT_TASKS[RLHF_TYPES[kind]]
    tasks = {"causal_lm": "sft", "embedding": "embedding", "generative_reranker": "reranker", "reranker": "reranker"}
    if (kind := job.get("task_type", default="causal_lm")) not in tasks:
        raise UserError(f"{job.place}: --task_type {kind} is unsupported; supported are {', '.join(tasks)}")
    if kind == "reranker":
        draft.refuse("task_type", "the score is yes against no, as with generative_reranker; there is no new head")
    draft.set("task", tasks[kind], "task_type")
    return SWIFT_TASKS[tasks[kind]]


class Batch:
    """ms-swift's batch. The processes of a sequence-parallel group share their rows, so they count as one rank."""

    def __init__(self, draft: Draft, processes: int, default_accumulation: int | None = None) -> None:
        job = draft.job
        sequence = job.get("sequence_parallel_size", count, 1)
        if processes % sequence:
            raise job.error("sequence_parallel_size", f"{sequence} does not divide the {processes} processes")
        self.ranks, self.per_rank = processes // sequence, job.get("per_device_train_batch_size", count, 1)
        default = default_accumulation or math.ceil(16 / self.per_rank / processes)
        self.accumulation = job.get("gradient_accumulation_steps", count, default)
        self.per_pass = self.per_rank * self.ranks
        self.per_step = self.per_pass * self.accumulation
        factors = f" x ranks {self.ranks} x accumulation {self.accumulation}"
        self.product = f"batch {self.per_rank}{factors * (self.per_step > self.per_rank)}"


def map_sft(draft: Draft, processes: int) -> set[str]:
    """Like its siblings, returns the kinds of job that this is, as `Direct.only` names them."""
    job = draft.job
    _map_conversations(draft, Batch(draft, processes))
    if "loss_type" in job.given and job.get("loss_type") != "cross_entropy":
        draft.refuse("loss_type", "SFTModule.token_loss can change the loss")
    return set()


def _map_conversations(draft: Draft, batch: Batch) -> None:
    job = draft.job
    if job.get("packing", boolean):
        length = job.get("packing_length", count, draft.values["data.max_length"])
        why = f"Packs of {length} tokens x {batch.product}."
        draft.set("batch.tokens", batch.per_step * length, f"{BATCH} packing packing_length", why)
    else:
        draft.set("batch.rows", batch.per_step, BATCH, f"{batch.product.capitalize()}.")
    if (scale := job.get("loss_scale")) is not None:
        try:
            draft.set("data.loss_scale", DataConfig(loss_scale=scale).loss_scale, "loss_scale")
        except UserError as error:
            draft.refuse("loss_scale", str(error))
    if job.get("is_binary_loss_scale", boolean):
        draft.refuse("is_binary_loss_scale", "weights always count; write them as 0 or 1 in the data")
    if "external_plugins" in job.given:
        draft.refuse("external_plugins", "plugins are loaded for GRPO's rewards and schedulers only")


def map_dpo(draft: Draft, processes: int) -> set[str]:
    job = draft.job
    _map_judged_answers(draft, Batch(draft, processes))
    draft.copy("beta", "dpo.beta", number)
    kind = job.get("rlhf_type", default="dpo")
    if kind == "orpo":
        draft.set("dpo.loss_type", kind, "rlhf_type")
        job.remarks.append(
            "On a text-only model ms-swift's ORPO labels every answer of a row, and this config the last."
        )
        return set()
    if kind != "dpo":
        loss = draft.choose(
            "loss_type", {"sigmoid": "cpo", "simpo": "simpo"}, "simpo" if kind == "simpo" else "sigmoid"
        )
        draft.set("dpo.loss_type", loss, "rlhf_type loss_type")
        # SimPO's beta goes with --rlhf_type, and not with the loss.
        draft.copy("beta", "dpo.beta", number, 2.0 if kind == "simpo" else 0.1)
        return {"smoothed pairs", "CPO", loss}
    _map_reference(draft)
    losses = job.get("loss_type", texts, ["sigmoid"])
    if missing := [name for name in losses if name not in DPO_LOSSES]:
        draft.refuse("loss_type", f"sigmoid stands in for all; there is no {' and no '.join(missing)}")
        return {"smoothed pairs", "DPO"}
    draft.set("dpo.loss_type", losses if len(losses) > 1 else losses[0], "loss_type")
    return {"smoothed pairs", "DPO", "DPO with its own losses"}


def map_kto(draft: Draft, processes: int) -> set[str]:
    _map_judged_answers(draft, Batch(draft, processes))
    _map_reference(draft)
    draft.copy("beta", "kto.beta", number)
    loss = draft.choose("loss_type", {name: name for name in ("kto", "apo_zero_unpaired")}, "kto")
    draft.set("kto.loss_type", loss, "loss_type")
    return {"KTO"}


def _map_judged_answers(draft: Draft, batch: Batch) -> None:
    _map_conversations(draft, batch)
    if draft.values.get("data.loss_scale", "last_round") not in ("last_round", "last_round+ignore_empty_think"):
        draft.refuse("loss_scale", "last_round stands in; to label an earlier answer, give its message loss: true")
        draft.unset("data.loss_scale")
    if "data.loss_scale" not in draft.values:
        draft.set("data.loss_scale", "last_round")


def _map_reference(draft: Draft) -> None:
    job, adapter = draft.job, draft.values.get("model.adapter")
    key, adapters = f"{draft.values['task']}.reference", job.get("ref_adapters", texts, [])
    model = job.get("ref_model", default=job.get("model"))
    if adapter is not None or "ref_model" in job.given:
        draft.set(key, "start" if adapters == [adapter] else "base", "ref_adapters ref_model")
    if adapters not in ([], [adapter]):
        draft.refuse("ref_adapters", "the reference has the adapter that the run starts from, or none")
    if model != draft.values["model.path"]:
        draft.refuse(
            "ref_model" if "ref_model" in job.given else "resume_from_checkpoint", "the reference is model.path"
        )


def map_embedding(draft: Draft, processes: int) -> set[str]:
    job, batch = draft.job, Batch(draft, processes)
    loss = draft.choose("loss_type", {name: name for name in EMBEDDING_LOSSES}, "infonce")
    draft.set("embedding.loss", loss, "loss_type")
    draft.set("embedding.max_positives", 1)
    pooled = loss == "infonce" and job.get("INFONCE_USE_BATCH", boolean, True)
    if not pooled:
        draft.set("batch.rows", batch.per_step, BATCH, _summed(batch))
        return {"embedding", "InfoNCE"} if loss == "infonce" else {"embedding"}
    why = f"Batch {batch.per_rank} x ranks {batch.ranks}: the pool of negatives, which here is the whole step."
    if batch.accumulation > 1:
        logged = f", and the logged loss is 1/{batch.accumulation} of its sum" * (job.program == "swift")
        why += (
            f" ms-swift's accumulation adds no negatives, so it is left out: an epoch has {batch.accumulation} times as"
            f" many steps{logged}. Step counts below are unchanged."
        )
    draft.set("batch.rows", batch.per_pass, BATCH, why)
    if job.get("INFONCE_MASK_FAKE_NEGATIVE", boolean):
        margin = job.get("INFONCE_FAKE_NEG_MARGIN", number, 0.1)
        draft.set("embedding.false_negative_margin", margin, "INFONCE_MASK_FAKE_NEGATIVE INFONCE_FAKE_NEG_MARGIN")
    return {"embedding", "InfoNCE", "in-batch InfoNCE"}


def map_reranker(draft: Draft, processes: int) -> set[str]:
    batch = Batch(draft, processes)
    draft.set("batch.rows", batch.per_step, BATCH, _summed(batch))
    losses = {"pointwise_reranker": "pointwise", "listwise_reranker": "listwise"}
    losses |= {"generative_reranker": "pointwise", "listwise_generative_reranker": "listwise", "reranker": "pointwise"}
    loss = draft.choose("loss_type", losses, "pointwise_reranker")
    draft.set("reranker.loss", loss, "loss_type")
    return {"reranker", f"{loss} reranker"}


def _summed(batch: Batch) -> str:
    remark = " The logged loss is a mean, where ms-swift sums over accumulation." * (batch.accumulation > 1)
    return f"{batch.product.capitalize()}.{remark}"


def map_grpo(draft: Draft, processes: int) -> set[str]:
    job = draft.job
    _map_prompts(draft, Batch(draft, processes, default_accumulation=1))
    draft.set("data.drop_last", True)
    draft.copy("beta", "grpo.beta", number)
    _map_reference(draft)
    loss = draft.choose("loss_type", {name: name for name in POLICY_LOSSES}, "grpo")
    draft.set("grpo.loss_type", loss, "loss_type")
    if "top_k" in job.given:
        draft.set("grpo.top_k", max(0, job.get("top_k", integer)), "top_k")
    if "max_new_tokens" in job.given:
        draft.copy("max_new_tokens", "grpo.max_completion_length", count)
    if job.get("loss_scale", default="default") != "default" and "multi_turn_scheduler" in job.given:
        draft.refuse("loss_scale", "every turn's completion is trained, unless the scheduler returns a mask")

    rewards = job.get("reward_funcs", texts)
    if not rewards:
        raise UserError(f"{job.place}: the command has no --reward_funcs, and reward models are unsupported")
    draft.set("grpo.rewards", ["length" if name == "soft_overlong" else name for name in rewards], "reward_funcs")
    if missing := [name for name in rewards if name in MISSING_REWARDS]:
        draft.refuse("reward_funcs", f"not built in: {', '.join(missing)}. The run is refused until a plugin has it")
    kinds = {"GRPO", _map_rollout(draft)} | ({"soft_overlong"} & set(rewards))
    return kinds | {"multi-turn GRPO"} if "multi_turn_scheduler" in job.given else kinds


def map_distill(draft: Draft, processes: int) -> set[str]:
    job, batch = draft.job, Batch(draft, processes)
    _map_conversations(draft, batch)
    if "data.loss_scale" not in draft.values:
        draft.set("data.loss_scale", "last_round")
    draft.set("data.drop_last", True)
    map_teacher(draft)
    for name in ("beta", "temperature"):
        draft.copy(name, f"distill.{name}", number)
    if job.get("lmbda", number) == 0:
        return {"GKD"}
    for name in ("max_completion_length", "max_new_tokens"):
        draft.copy(name, "distill.max_completion_length", count)
    draft.copy("top_p", "distill.top_p", number)
    if "top_k" in job.given:
        draft.set("distill.top_k", max(0, job.get("top_k", integer)), "top_k")
    for name, own in (("steps_per_generation", batch.accumulation), ("generation_batch_size", batch.per_step)):
        if job.get(name, count, own) != own:
            draft.refuse(name, "each step samples for its own rows")
    for name in [name for name in ("multi_turn_scheduler", "log_completions") if name in job.given]:
        draft.refuse(name, "only GRPO has it")
    return {"GKD", _map_rollout(draft)}


def _map_prompts(draft: Draft, batch: Batch) -> None:
    job = draft.job
    group = job.get("num_generations", count, 8)
    passes = job.get("steps_per_generation", count, batch.accumulation)
    generated = job.get("generation_batch_size", count, batch.per_pass * passes)
    completions, why = batch.per_step, f"Prompts: {batch.product}, over {group} completions each."
    if completions % group:
        completions, why = generated, f"Prompts: one rollout of {generated} completions, over {group} each."
    if completions % group:
        raise job.error("num_generations", f"{group} does not divide the {completions} completions of a rollout")
    names = "steps_per_generation generation_batch_size"
    draft.set("batch.rows", completions // group, f"{BATCH} {names}", why)
    if generated != batch.per_step:
        for name in [name for name in names.split() if name in job.given]:
            draft.refuse(name, "each step has a rollout of its own, of batch.rows prompts")


def _map_rollout(draft: Draft) -> str:
    job, section = draft.job, f"{draft.values['task']}.rollout"
    if not job.get("use_vllm", boolean) or "model.quantize" in draft.values:
        draft.set(f"{section}.engine", "builtin", "use_vllm")
        if job.get("use_vllm", boolean):
            draft.refuse("use_vllm", "the built-in engine stands in, as vLLM does not work with NF4 weights")
        return "built-in rollout"
    draft.set(f"{section}.engine", "vllm", "use_vllm vllm_mode")
    urls = job.get("vllm_server_base_url", texts) or [
        f"http://{host}:{job.get('vllm_server_port', texts, ['8000'])[0]}"
        for host in job.get("vllm_server_host", texts, [])
    ]
    # Without --vllm_mode, ms-swift 3 took a server's address to mean a server.
    if job.get("vllm_mode", default="server" if urls else "colocate") != "server":
        return "colocated vLLM"
    if not urls:
        raise job.error("vllm_mode", "server needs --vllm_server_host or --vllm_server_base_url")
    names = "vllm_server_base_url vllm_server_host vllm_server_port"
    draft.set(f"{section}.server_url", urls[0], names, "Start `vllm serve` there, as docs/rollout.md shows.")
    if draft.values["task"] == "grpo" and "multi_turn_scheduler" not in job.given:
        job.remarks.append(
            "If your `swift rollout` has a --multi_turn_scheduler, set grpo.multi_turn_scheduler, grpo.max_turns and"
            " grpo.plugins: here the trainer runs it."
        )
    if len(urls) > 1:
        draft.refuse(draft.sources[f"{section}.server_url"][0], "one server is used: the first")
    return "vLLM server"


SWIFT_TASKS = {
    "sft": SwiftTask(map_sft),
    "embedding": SwiftTask(map_embedding, image_max_tokens=1800, short_videos=True),
    "reranker": SwiftTask(map_reranker, image_max_tokens=1280, short_videos=True),
    # GRPO has a sampler of its own, which only this flag reaches.
    "grpo": SwiftTask(map_grpo, truncation="left", shuffle_flags=("dataset_shuffle",)),
    "dpo": SwiftTask(map_dpo, dropout=False),
    "kto": SwiftTask(map_kto, dropout=False),
    "distill": SwiftTask(map_distill),
}
