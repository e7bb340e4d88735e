"""The settings that every task shares, with ms-swift's defaults where a job leaves them out."""

import math
import re
from pathlib import Path

from qvltrain.commands.from_swift.draft import Draft
from qvltrain.commands.from_swift.job import Job
from qvltrain.commands.from_swift.models import check_loadable, model_of, model_type
from qvltrain.commands.from_swift.parts import map_parts, map_targets
from qvltrain.commands.from_swift.tasks import SwiftTask
from qvltrain.commands.from_swift.values import boolean, count, integer, mapping, number, texts
from qvltrain.config.tasks import task_spec
from qvltrain.config.text_files import read_text
from qvltrain.errors import UserError

MODEL_CONTEXT = 262144
KEEP_ALL = 1000000
LOGGERS = ("tensorboard", "wandb", "mlflow", "comet")
MONITORED = ("loss", "reward", "rewards/accuracies", "rewards/margins")


def map_model(draft: Draft) -> None:
    job = draft.job
    if "model" not in job.given:
        raise UserError(f"{job.place}: the command has no --model")
    draft.copy("model", "model.path")
    draft.set("output_dir", f"output/{Path(job.get('model')).name}")
    lora = draft.choose("tuner_type", {"lora": True, "full": False}, "lora")
    draft.set("optim.lr", 1e-4 if lora else 1e-5, "tuner_type")
    _check_model(draft)
    if model_of(job).mixture or model_type(job) is None:
        draft.copy("router_aux_loss_coef", "model.router_loss", number)

    parts = {"vision": ("freeze_vit", True), "aligner": ("freeze_aligner", True), "language": ("freeze_llm", False)}
    frozen = [part for part, (name, default) in parts.items() if job.get(name, boolean, default)]
    draft.set("model.freeze", frozen, "tuner_type freeze_vit freeze_aligner freeze_llm")
    if (checkpoint := job.get("resume_from_checkpoint")) is not None:
        draft.set("model.adapter" if lora else "model.path", checkpoint, "resume_from_checkpoint resume_only_model")
        draft.refuse("resume_from_checkpoint", "its weights are loaded; its optimiser state and step count are not")
    elif lora and job.get("adapters", texts):
        draft.copy("adapters", "model.adapter")
    elif lora:
        draft.set("model.lora", {}, "tuner_type")
        map_targets(draft)
    map_parts(draft, lora)

    names = "gradient_checkpointing vit_gradient_checkpointing fsdp"
    language = job.get("gradient_checkpointing", boolean, True)
    # Under --fsdp, ms-swift's settings for recomputing and offloading activations are in that file.
    if language or job.get("vit_gradient_checkpointing", boolean, language) or job.get("fsdp"):
        draft.set("model.recompute", "auto", names, "Both towers recompute and offload as much as memory demands.")
    else:
        draft.set("model.recompute", "none", names)


def _check_model(draft: Draft) -> None:
    job, model = draft.job, model_of(draft.job)
    check_loadable(draft, "model")
    if job.get("template", default=model.templates[0]) not in model.templates:
        draft.refuse("template", "the template is the model's own ChatML")
    if job.get("agent_template", default=model.agent_template) != model.agent_template:
        draft.refuse("agent_template", f"this model's tools are written as by {model.agent_template}")


def map_data(draft: Draft, task: SwiftTask) -> None:
    job = draft.job
    if not job.get("dataset", texts):
        advice = "; name there the files that --cached_dataset was made from" * ("cached_dataset" in job.given)
        raise UserError(f"{job.place}: the command has no --dataset{advice}")
    draft.copy("dataset", "data.train", texts)
    draft.set("data.template", "swift", why="The tokens are ms-swift's, not those of the chat template.")
    for name in ("dataset", "val_dataset"):
        if any(entry.lower().startswith("ms::") for entry in job.get(name, texts, [])):
            draft.refuse(name, "ModelScope is not read; download the data, or name its Hugging Face id")
    _note_hub_ids(draft)
    _map_validation_rows(draft)
    draft.copy("max_length", "data.max_length", count, MODEL_CONTEXT)
    cuts = {"delete": "none", "left": "left", "right": "right"}
    truncation = draft.choose("truncation_strategy", cuts, task.truncation)
    draft.set("data.truncation", truncation, "truncation_strategy")
    draft.set("data.on_bad_row", "error" if job.get("strict", boolean) else "skip", "strict")
    shuffles = task.shuffle_flags
    draft.set("data.shuffle", any(job.get(name, boolean, True) for name in shuffles), " ".join(shuffles))

    system = job.get("system")
    if system is not None and system.endswith(".txt"):
        try:
            draft.set("data.system", read_text(Path(system)), "system")
        except UserError as error:
            draft.refuse("system", f"write the prompt in data.system, as its file could not be read ({error})")
    elif system is not None:
        draft.set("data.system", system.replace("\\n", "\n"), "system")
    _map_media(draft, task)


def _eval_strategy_flag(job: Job) -> str:
    """Unless told otherwise, ms-swift validates when it saves."""
    return "eval_strategy" if "eval_strategy" in job.given else "save_strategy"


def _map_validation_rows(draft: Draft) -> None:
    job = draft.job
    strategy = _eval_strategy_flag(job)
    if job.get(strategy) == "no":
        if "val_dataset" in job.given or job.get("split_dataset_ratio", number):
            job.remarks.append(f"With {job.show(strategy)}, ms-swift never validates; nor does this config.")
    elif "val_dataset" in job.given:
        draft.copy("val_dataset", "data.val", texts)
    elif job.get("split_dataset_ratio", number) and job.get("streaming", boolean):
        job.remarks.append("With --streaming, ms-swift holds out no rows for validation; nor does this config.")
    else:
        draft.copy("split_dataset_ratio", "data.val_ratio", number)


def _note_hub_ids(draft: Draft) -> None:
    job = draft.job
    entries = [entry.partition("#")[0] for name in ("dataset", "val_dataset") for entry in job.get(name, texts, [])]
    ids = [entry for entry in entries if re.fullmatch(r"[\w-]+/[\w-]+(:[\w/-]+)?", entry)]
    if ids and not job.get("use_hf", boolean) and job.get("USE_HF", default="0") == "0":
        job.remarks.append(
            f"{', '.join(ids)}: what is not a folder is looked up on the Hugging Face hub, not on ModelScope, and"
            " without the preprocessing of ms-swift's registered data sets."
        )


def _map_media(draft: Draft, task: SwiftTask) -> None:
    job, model = draft.job, model_of(draft.job)
    if job.get("norm_bbox", default=model.norm_bbox) != model.norm_bbox:
        draft.refuse("norm_bbox", f"boxes are in the model's own units, as with {model.norm_bbox}")

    def tokens(key: str, name: str, in_pixels: str, default: int | None = None) -> None:
        if name in job.given or in_pixels not in job.given:
            draft.copy(name, key, count, default)
        else:
            draft.set(key, max(1, job.get(in_pixels, count) // model.pixels_per_token), in_pixels)

    tokens("data.image_min_tokens", "IMAGE_MIN_TOKEN_NUM", "MIN_PIXELS")
    tokens("data.image_max_tokens", "IMAGE_MAX_TOKEN_NUM", "MAX_PIXELS", task.image_max_tokens)
    tokens("data.video_min_tokens", "VIDEO_MIN_TOKEN_NUM", "VIDEO_MIN_PIXELS")
    tokens("data.video_max_tokens", "VIDEO_MAX_TOKEN_NUM", "VIDEO_MAX_PIXELS")
    least = draft.values.get("data.video_min_tokens", 128)
    if draft.values.get("data.video_max_tokens", least) < least:
        why = f"ms-swift raises the script's {draft.values['data.video_max_tokens']} to the minimum; here less works."
        draft.set("data.video_max_tokens", least, " ".join(draft.sources["data.video_max_tokens"]), why)
    cap = job.get("max_pixels", integer, 0) // model.pixels_per_token
    if 0 < cap < draft.values.get("data.image_max_tokens", math.inf):
        why = "ms-swift resizes twice for --max_pixels, so its pictures may differ by a row of tokens."
        draft.set("data.image_max_tokens", cap, "max_pixels", why)
    if "MODEL_SEQ_LEN" in job.given:
        draft.set("data.video_total_tokens", int(0.9 * job.get("MODEL_SEQ_LEN", count)), "MODEL_SEQ_LEN")
    if task.short_videos:
        draft.set("data.video_fps", 1.0)
        draft.set("data.video_max_frames", 64)


def map_optimiser(draft: Draft) -> None:
    job = draft.job
    if "optim" in job.given:
        names = {"adamw_torch_fused": "adamw", "adamw_torch": "adamw", "sgd": "sgd"}
        draft.set("optim.name", draft.choose("optim", names, "adamw_torch_fused"), "optim")
    # It overrides --optim. The other three only give some weights rates of their own, which other flags set.
    plugins = {"muon": "muon"} | dict.fromkeys(("default", "multimodal", "lorap"))
    if name := draft.choose("optimizer", plugins, "default"):
        draft.set("optim.name", name, "optimizer")
        if rates := [job.spelling[rate] for rate in ("vit_lr", "aligner_lr", "lorap_lr_ratio") if rate in job.given]:
            job.remarks.append(f"ms-swift's Muon ignores {' and '.join(rates)}; this config does not.")
    elif "optimizer" in job.given:
        draft.set("optim.name", draft.values.get("optim.name", "adamw"), "optim optimizer")
    betas = [job.get("adam_beta1", number, 0.9), job.get("adam_beta2", number, 0.95)]
    draft.set("optim.betas", betas, "adam_beta1 adam_beta2")
    shapes = {"cosine": "cosine", "cosine_with_min_lr": "cosine", "linear": "linear"}
    shapes |= {"constant": "constant", "constant_with_warmup": "constant"}
    draft.set("optim.schedule", draft.choose("lr_scheduler_type", shapes, "cosine"), "lr_scheduler_type")

    options = job.get("lr_scheduler_kwargs", mapping, {})
    rate = job.get("learning_rate", number, draft.values["optim.lr"])
    floors = {"min_lr": rate, "min_lr_rate": 1.0}
    for option, value in options.items():
        if floors.get(option) and isinstance(value, int | float):
            draft.set("optim.min_lr_ratio", value / floors[option], "lr_scheduler_kwargs")
        else:
            draft.refuse("lr_scheduler_kwargs", f"{option} is not read; min_lr and min_lr_rate are")
    if job.get("lr_scheduler_type") != "constant":
        steps = job.get("warmup_steps", number, 0)
        if steps >= 1:
            draft.set("optim.warmup_steps", int(steps), "warmup_steps")
        else:
            draft.set("optim.warmup_ratio", steps or job.get("warmup_ratio", number, 0.0), "warmup_ratio warmup_steps")


def map_hardware(draft: Draft) -> int:
    """Returns the number of ms-swift's processes."""
    job = draft.job
    per_node, nodes = job.get("NPROC_PER_NODE", count, 1), job.get("NNODES", count, 1)
    visible = job.get("CUDA_VISIBLE_DEVICES", default="").split(",")
    if "NPROC_PER_NODE" not in job.given and len(visible) > 1:
        why = "ms-swift spreads one model over these cards; here they share the rows of each step."
        draft.set("trainer.devices", len(visible), "CUDA_VISIBLE_DEVICES", why)
    else:
        draft.set("trainer.devices", per_node, "NPROC_PER_NODE")
    draft.set("trainer.num_nodes", nodes, "NNODES")
    if job.get("use_cpu", boolean):
        draft.set("trainer.accelerator", "cpu", "use_cpu")

    dtypes = {"auto": "auto", "bfloat16": "bf16-mixed", "float16": "16-mixed", "float32": "32-true"}
    precision = draft.choose("torch_dtype", dtypes, "auto")
    why = (
        "On a GPU, ms-swift adds fp16 autocast to float32."
        if precision == "32-true" and "fp16" not in job.given
        else ""
    )
    if job.get("bf16", boolean) or job.get("fp16", boolean):
        precision, why = "bf16-mixed" if job.get("bf16", boolean) else "16-mixed", ""
    draft.set("trainer.precision", precision, "torch_dtype bf16 fp16", why)
    if job.get("fsdp"):
        draft.set("parallel.strategy", "fsdp", "fsdp")
    if job.get("deepspeed") and draft.values.get("optim.name") == "muon":
        draft.set("parallel.strategy", "auto", "deepspeed", "Muon works with neither ZeRO nor offloading.")
    elif job.get("deepspeed"):
        _map_deepspeed(draft)
    return per_node * nodes


def _map_deepspeed(draft: Draft) -> None:
    job = draft.job
    preset = job.get("deepspeed")
    if preset.endswith(".json"):
        draft.set("parallel.deepspeed", preset, "deepspeed", "The ZeRO stage and offloading come from this file.")
        return
    if preset in ("zero0", "zero1", "zero2", "zero3", "zero2_offload", "zero3_offload"):
        stage, why = int(preset[4]), ""
        offloaded = ["optimizer", "param"][: stage - 1] if preset.endswith("offload") else []
    else:
        try:
            zero = job.get("deepspeed", mapping)["zero_optimization"]
            stage, why = int(zero["stage"]), "Of DeepSpeed's settings, the stage and offloading were read."
            devices = {part: (zero.get(f"offload_{part}") or {}).get("device") for part in ("optimizer", "param")}
        except (ValueError, KeyError, TypeError, AttributeError):
            draft.refuse("deepspeed", "no ZeRO stage could be read from it; set parallel.strategy")
            return
        offloaded = [part for part, device in devices.items() if device not in (None, "none")]
    draft.set("parallel.strategy", f"zero{stage}" if stage else "ddp", "deepspeed", why)
    if offloaded:
        draft.set("parallel.offload", "all" if "param" in offloaded else "optimizer", "deepspeed")


def map_length(draft: Draft) -> None:
    job = draft.job
    if job.get("max_steps", integer, -1) > 0:
        draft.copy("max_steps", "trainer.max_steps", integer)
        draft.copy("max_epochs", "trainer.max_epochs", count)
        return
    epochs = min(job.get("num_train_epochs", number, 3.0), job.get("max_epochs", count, math.inf))
    draft.set("trainer.max_epochs", math.ceil(epochs), "num_train_epochs max_epochs")
    if epochs % 1:
        draft.refuse("num_train_epochs", "rounded up to whole epochs; trainer.max_steps ends a run within one")


def map_records(draft: Draft) -> None:
    """Checkpoints, validation and loggers."""
    job = draft.job

    def interval(name: str, default: int) -> int:
        steps = job.get(name, number, default)
        if steps < 1:
            draft.refuse(name, f"intervals are counted in steps; {default} stands in")
        return int(steps) if steps >= 1 else default

    draft.set("trainer.log_every_n_steps", interval("logging_steps", 5), "logging_steps")
    saving = draft.choose("save_strategy", {"steps": "steps", "no": "no"}, "steps")
    every = interval("save_steps", 500)
    if saving == "no":
        draft.set("checkpoint.every_n_steps", 0, "save_strategy", "The last step is still saved and exported.")
    else:
        draft.set("checkpoint.every_n_steps", every, "save_strategy save_steps")
    limit = job.get("save_total_limit", integer, 0)
    draft.set("checkpoint.keep", limit if limit > 0 else KEEP_ALL, "save_total_limit", "All." * (limit <= 0))
    if "save_only_model" in job.given:
        weights_only = job.get("save_only_model", boolean)
        draft.set("checkpoint.optimizer", not weights_only, "save_only_model", "The run cannot resume." * weights_only)

    if draft.values.get("data.val") or draft.values.get("data.val_ratio"):
        if job.get(_eval_strategy_flag(job), default="steps") == "steps":
            draft.set("trainer.val_check_interval", interval("eval_steps", every), "eval_strategy eval_steps")
        else:
            draft.set("trainer.val_check_interval", None, "eval_strategy", "Validation runs after each epoch.")
        can_generate = "validation.generate" in task_spec(draft.values["task"]).optional_keys
        if can_generate and job.get("predict_with_generate", boolean):
            why = "Scores exact matches, where ms-swift scores ROUGE and BLEU."
            draft.set("validation.generate", True, "predict_with_generate", why)
            draft.copy("max_new_tokens", "validation.max_new_tokens", count, 64)
        if (metric := job.get("metric_for_best_model", default="").removeprefix("eval_")) in MONITORED:
            draft.set("checkpoint.monitor", f"val/{metric}", "metric_for_best_model")
            mode = {True: "max", False: "min"}.get(job.get("greater_is_better", boolean), "auto")
            draft.set("checkpoint.mode", mode, "greater_is_better")
        elif metric:
            draft.refuse("metric_for_best_model", "name one of the val/ metrics in checkpoint.monitor")

    named = [name.removesuffix("_ml") for name in job.get("report_to", texts, ["tensorboard"]) if name != "none"]
    draft.set("trainer.logger", [name for name in named if name in LOGGERS], "report_to")
    if set(named) - set(LOGGERS):
        draft.refuse("report_to", f"the loggers are {', '.join(LOGGERS)}")
    if "disable_tqdm" in job.given:
        draft.set("trainer.enable_progress_bar", not job.get("disable_tqdm", boolean), "disable_tqdm")
