"""What becomes of each of ms-swift's settings. Lower case is a flag; upper case is an environment variable."""

from dataclasses import dataclass
from typing import Any

from qvltrain.commands.from_swift.values import boolean, count, integer, mapping, number, numbers, text, texts


@dataclass(frozen=True)
class Direct:
    """A setting whose value passes to one key. `default` is ms-swift's, given where ours differs."""

    name: str
    key: str
    kind: Any
    default: Any = None
    only: str | None = None  # the kind of job in which it has an effect


def _same_name(section: str, only: str | None, **kinds: Any) -> list[Direct]:
    return [Direct(name, f"{section}.{name}", kind, only=only) for name, kind in kinds.items()]


DIRECT = [
    Direct("output_dir", "output_dir", text),
    Direct("seed", "seed", integer),
    Direct("lora_rank", "model.lora.rank", integer, 8, "new LoRA"),
    Direct("lora_alpha", "model.lora.alpha", number, 32.0, "new LoRA"),
    Direct("lora_dropout", "model.lora.dropout", number, 0.05, "new LoRA with dropout"),
    *_same_name("model.lora", "new LoRA", use_rslora=boolean, use_dora=boolean),
    Direct("torch_compile", "model.compile", boolean),
    Direct("data_seed", "data.sample_seed", integer),
    Direct("interleave_prob", "data.mix", numbers),
    Direct("stopping_strategy", "data.mix_until", text, only="interleaved"),
    Direct("columns", "data.columns", mapping),
    Direct("enable_thinking", "data.thinking", boolean),
    Direct("dataloader_drop_last", "data.drop_last", boolean),
    Direct("ROOT_IMAGE_DIR", "data.media_root", text),
    Direct("QWENVL_BBOX_FORMAT", "data.bbox_format", text),
    Direct("FPS", "data.video_fps", number),
    Direct("FPS_MIN_FRAMES", "data.video_min_frames", integer),
    Direct("FPS_MAX_FRAMES", "data.video_max_frames", integer),
    Direct("learning_rate", "optim.lr", number),
    Direct("vit_lr", "optim.vision_lr", number),
    Direct("aligner_lr", "optim.aligner_lr", number),
    Direct("weight_decay", "optim.weight_decay", number),
    Direct("adam_epsilon", "optim.eps", number),
    Direct("max_grad_norm", "optim.clip", number),
    Direct("sequence_parallel_size", "parallel.sequence", count),
    Direct("ddp_timeout", "parallel.timeout", number),
    Direct("SBATCH_PARTITION", "slurm.partition", text),
    Direct("SBATCH_ACCOUNT", "slurm.account", text),
    Direct("SBATCH_TIME", "slurm.time", text),
    Direct("mrl_dims", "embedding.mrl_dims", mapping, only="embedding"),
    Direct("INFONCE_TEMPERATURE", "embedding.temperature", number, 0.1, "InfoNCE"),
    Direct("INFONCE_USE_BATCH", "embedding.in_batch_negatives", boolean, only="InfoNCE"),
    Direct("INFONCE_HARD_NEGATIVES", "embedding.max_negatives", integer, only="InfoNCE"),
    Direct("INFONCE_INCLUDE_QQ", "embedding.query_query", boolean, only="in-batch InfoNCE"),
    Direct("INFONCE_INCLUDE_DD", "embedding.document_document", boolean, only="in-batch InfoNCE"),
    Direct("MAX_POSITIVE_SAMPLES", "reranker.max_positives", integer, only="reranker"),
    Direct("MAX_NEGATIVE_SAMPLES", "reranker.max_negatives", integer, only="reranker"),
    Direct("LISTWISE_RERANKER_TEMPERATURE", "reranker.temperature", number, only="listwise reranker"),
    Direct("rpo_alpha", "dpo.rpo_alpha", number, only="DPO"),
    Direct("loss_weights", "dpo.loss_weights", numbers, only="DPO with its own losses"),
    Direct("label_smoothing", "dpo.label_smoothing", number, only="smoothed pairs"),
    Direct("cpo_alpha", "dpo.cpo_alpha", number, only="CPO"),
    Direct("simpo_gamma", "dpo.simpo_gamma", number, only="simpo"),
    *_same_name("kto", "KTO", desirable_weight=number, undesirable_weight=number),
    *_same_name("distill", "GKD", lmbda=number, sft_alpha=number),
    Direct("external_plugins", "grpo.plugins", texts, only="GRPO"),
    *_same_name("grpo", "GRPO", num_generations=count, max_completion_length=integer, temperature=number),
    *_same_name("grpo", "GRPO", top_p=number, epsilon=number, epsilon_high=number, reward_weights=numbers),
    *_same_name("grpo", "GRPO", num_iterations=integer, dynamic_sample=boolean, max_resample_times=integer),
    *_same_name("grpo", "GRPO", overlong_filter=boolean, log_completions=boolean, multi_turn_scheduler=text),
    *_same_name("grpo", "GRPO", scale_rewards=text, importance_sampling_level=text),
    *_same_name("grpo", "GRPO", rollout_importance_sampling_mode=text, rollout_importance_sampling_threshold=number),
    *_same_name("grpo", "multi-turn GRPO", max_turns=integer),
    *_same_name("grpo", "soft_overlong", soft_cache_length=integer),
    Direct("vllm_tensor_parallel_size", "grpo.rollout.tensor_parallel", integer, only="colocated vLLM"),
    Direct("vllm_gpu_memory_utilization", "grpo.rollout.gpu_memory_utilization", number, only="colocated vLLM"),
    Direct("vllm_max_model_len", "grpo.rollout.max_model_len", integer, only="colocated vLLM"),
    *_same_name("grpo.rollout", "colocated vLLM", sleep_level=integer, offload_model=boolean),
    *_same_name("grpo.rollout", "colocated vLLM", offload_optimizer=boolean),
    Direct("vllm_engine_kwargs", "grpo.rollout.vllm_args", mapping, only="colocated vLLM"),
    Direct("vllm_enforce_eager", "grpo.rollout.vllm_args.enforce_eager", boolean, only="colocated vLLM"),
    Direct("vllm_max_num_seqs", "grpo.rollout.vllm_args.max_num_seqs", integer, only="colocated vLLM"),
    Direct(
        "vllm_enable_prefix_caching", "grpo.rollout.vllm_args.enable_prefix_caching", boolean, only="colocated vLLM"
    ),
    Direct("vllm_limit_mm_per_prompt", "grpo.rollout.vllm_args.limit_mm_per_prompt", mapping, only="colocated vLLM"),
    Direct("async_generate", "grpo.rollout.asynchronous", boolean, only="vLLM server"),
    Direct("vllm_server_timeout", "grpo.rollout.timeout_s", number, only="vLLM server"),
]

# The settings that are combined or respelt, and the keys that they reach.
DERIVED = {
    "task_type rlhf_type": "task",
    "model": "model.path",
    "adapters resume_from_checkpoint resume_only_model": "model.adapter model.path",
    "tuner_type": "model.lora model.freeze optim.lr",
    "target_modules": "model.lora.targets model.freeze",
    "target_parameters": "model.lora.targets model.freeze_parameters",
    "router_aux_loss_coef": "model.router_loss",
    "target_regex": "model.lora.target_regex model.freeze",
    "modules_to_save": "model.full",
    "lorap_lr_ratio": "optim.lorap_lr_ratio",
    "new_special_tokens": "model.new_tokens",
    "freeze_parameters": "model.freeze_parameters",
    "freeze_parameters_regex": "model.freeze_parameters_regex",
    "trainable_parameters": "model.trainable_parameters",
    "trainable_parameters_regex": "model.trainable_parameters_regex",
    "freeze_vit freeze_aligner freeze_llm": "model.freeze",
    "gradient_checkpointing vit_gradient_checkpointing": "model.recompute",
    "quant_method quant_bits bnb_4bit_quant_type bnb_4bit_use_double_quant": "model.quantize",
    "dataset": "data.train",
    "val_dataset": "data.val",
    "split_dataset_ratio": "data.val_ratio",
    "max_length": "data.max_length",
    "truncation_strategy": "data.truncation",
    "strict": "data.on_bad_row",
    "system": "data.system",
    "loss_scale": "data.loss_scale",
    "dataset_shuffle train_dataloader_shuffle": "data.shuffle",
    "IMAGE_MIN_TOKEN_NUM MIN_PIXELS": "data.image_min_tokens",
    "IMAGE_MAX_TOKEN_NUM MAX_PIXELS max_pixels": "data.image_max_tokens",
    "VIDEO_MIN_TOKEN_NUM VIDEO_MIN_PIXELS": "data.video_min_tokens",
    "VIDEO_MAX_TOKEN_NUM VIDEO_MAX_PIXELS": "data.video_max_tokens",
    "MODEL_SEQ_LEN": "data.video_total_tokens",
    "per_device_train_batch_size gradient_accumulation_steps": "batch.rows batch.tokens",
    "packing packing_length": "batch.tokens",
    "steps_per_generation generation_batch_size": "batch.rows",
    "optim optimizer": "optim.name",
    "adam_beta1 adam_beta2": "optim.betas",
    "lr_scheduler_type": "optim.schedule",
    "lr_scheduler_kwargs": "optim.min_lr_ratio",
    "warmup_ratio warmup_steps": "optim.warmup_ratio optim.warmup_steps",
    "deepspeed": "parallel.strategy parallel.offload parallel.deepspeed",
    "fsdp": "parallel.strategy model.recompute",
    "NPROC_PER_NODE": "trainer.devices",
    "NNODES": "trainer.num_nodes",
    "use_cpu": "trainer.accelerator",
    "torch_dtype bf16 fp16": "trainer.precision",
    "max_steps": "trainer.max_steps",
    "num_train_epochs max_epochs": "trainer.max_epochs",
    "eval_strategy eval_steps": "trainer.val_check_interval",
    "logging_steps": "trainer.log_every_n_steps",
    "report_to": "trainer.logger",
    "disable_tqdm": "trainer.enable_progress_bar",
    "save_strategy save_steps": "checkpoint.every_n_steps",
    "save_total_limit": "checkpoint.keep",
    "save_only_model": "checkpoint.optimizer",
    "metric_for_best_model greater_is_better": "checkpoint.monitor checkpoint.mode",
    "predict_with_generate": "validation.generate",
    "max_new_tokens": "validation.max_new_tokens grpo.max_completion_length",
    "loss_type": "embedding.loss reranker.loss grpo.loss_type dpo.loss_type kto.loss_type",
    "beta": "grpo.beta dpo.beta kto.beta distill.beta",
    "teacher_model": "distill.teacher",
    "teacher_adapters": "distill.teacher_adapter",
    "teacher_deepspeed": "distill.teacher_sharded",
    "ref_model ref_adapters": "grpo.reference dpo.reference kto.reference",
    "INFONCE_MASK_FAKE_NEGATIVE INFONCE_FAKE_NEG_MARGIN": "embedding.false_negative_margin",
    "reward_funcs": "grpo.rewards",
    "top_k": "grpo.top_k",
    "use_vllm vllm_mode": "grpo.rollout.engine",
    "vllm_server_base_url vllm_server_host vllm_server_port": "grpo.rollout.server_url",
}

# Earlier spellings, and their present ones.
RENAMED = {"train_type": "tuner_type", "evaluation_strategy": "eval_strategy", "response_length": "max_new_tokens"}
RENAMED |= {"tensor_parallel_size": "vllm_tensor_parallel_size"}
RESPELT = {
    "scale_rewards": {"true": "group", "false": "none"},
    "loss_scale": {"last_round_with_ignore_empty_think": "last_round+ignore_empty_think"},
    "loss_type": {"channel_loss": "cross_entropy", "loss_scale": "cross_entropy"},
}

UNNEEDED = {
    "model_type teacher_model_type template agent_template norm_bbox check_model": (
        "the model's own files say what it is"
    ),
    "attn_impl experts_impl use_liger_kernel use_logits_to_keep tf32": (
        "the fastest kernels for the card are chosen at start-up"
    ),
    "bnb_4bit_compute_dtype bnb_4bit_quant_storage": "NF4 weights are stored as bytes, and used in trainer.precision",
    "padding_free packing_num_proc packing_strategy group_by_length padding_side": (
        "a step's rows are always packed, without padding"
    ),
    "enable_channel_loss channels": "channel losses are always logged",
    "is_binary_loss_scale": "fractional weights always count",
    "per_device_eval_batch_size eval_accumulation_steps auto_find_batch_size": "batch.micro_tokens sizes every pass",
    "load_from_cache_file dataset_num_proc lazy_tokenize streaming shuffle_buffer_size download_mode": (
        "rows are indexed once, and read when their step comes"
    ),
    "dataloader_num_workers dataloader_pin_memory dataloader_persistent_workers dataloader_prefetch_factor": (
        "the loader sizes itself; data.workers overrides it"
    ),
    "remove_unused_columns label_names vllm_server_pass_dataset": "every column reaches rewards and schedulers",
    "val_dataset_shuffle": "validation covers every row",
    "add_version create_checkpoint_symlink logging_dir run_name overwrite_output_dir": (
        "one output_dir is one run, which resumes; the model is in final/"
    ),
    "safe_serialization save_safetensors max_shard_size": "the export keeps the source's layout, in safetensors",
    "logging_first_step logging_strategy log_level log_on_each_node acc_strategy": "metrics.jsonl has fixed keys",
    "do_train do_eval load_args ignore_args_error": "the config is all that a run reads",
    "gradient_checkpointing_kwargs torch_empty_cache_steps ds3_gather_for_generation device_map"
    " gc_collect_after_offload": ("memory is managed by model.recompute and parallel.strategy"),
    "vllm_device num_infer_workers": "vLLM shares the training devices, or runs as a server",
    "ddp_backend ddp_find_unused_parameters local_rank": "the strategy sets up the process group",
    "move_model_batches vllm_enable_lora vllm_max_lora_rank vllm_server_group_port enable_flattened_weight_sync": (
        "weights reach vLLM merged, in buckets of grpo.rollout.bucket_mib"
    ),
    "use_hf USE_HF hub_token MODELSCOPE_CACHE": "ids are looked up on the Hugging Face hub, which reads HF_TOKEN",
    "NODE_RANK MASTER_ADDR MASTER_PORT": "no key: Lightning reads it from the environment, or from SLURM",
    "CUDA_VISIBLE_DEVICES": "no key: set it when you launch",
    "PYTORCH_CUDA_ALLOC_CONF": "expandable segments are the default; for other values, set it when you launch",
}

# Each with the value, if any, that switches it off and so needs no support. Any flag not named here is unsupported too.
UNSUPPORTED = {
    "lora_bias=none init_weights=true lora_dtype tuner_backend=peft": (
        "adapters are LoRA, rsLoRA or DoRA on linear layers"
    ),
    "freeze_parameters_ratio=0": "name a range of layers in model.freeze_parameters",
    "rope_scaling max_model_len model_revision": "prepare a model folder that has it",
    "enable_dft_loss=false label_smoothing_factor=0 neftune_noise_alpha": "SFTModule.token_loss can change the loss",
    "use_galore=false lisa_activated_layers=0": "the optimisers are AdamW, Muon and SGD",
    "cached_dataset cached_val_dataset custom_dataset_info custom_register_path model_name model_author": (
        "name the data's own files in data.train"
    ),
    "use_chat_template=true template_backend=swift response_prefix add_non_thinking_prefix=true": (
        "use data.template and data.thinking, or response_prefix in a row's chat_template_kwargs"
    ),
    "early_stop_interval callbacks load_best_model_at_end=false eval_on_start=false": (
        "use checkpoint.monitor, or a Lightning callback"
    ),
    "push_to_hub=false eval_use_evalscope=false": "do it afterwards, with final/",
    "zero_hpz_partition_size deepspeed_autotp_size": "shard with parallel.strategy and parallel.sequence",
    "advantage_estimator=grpo kl_in_reward=false delta top_entropy_quantile=1 log_entropy=false": (
        "docs/grpo.md lists the objectives"
    ),
    "sync_ref_model=false": "the reference never changes",
    "teacher_model_server gkd_logits_topk seq_kd=false": "the teacher runs in the job, over the whole vocabulary",
    "offload_teacher_model=false": "set distill.teacher_quantize or distill.teacher_sharded",
    "reward_model reward_model_plugin": "call the model from a reward function",
    "repetition_penalty=1 min_p=0 stop_words": "sampling has temperature, top_k and top_p",
    "repetition_n_grams=3 repetition_max_penalty=-1 soft_max_length": "write a reward function",
    "completion_length_limit_scope=per_round": "grpo.max_completion_length applies to each turn",
    "MAX_RATIO=200 VIDEO_TOTAL_PIXELS LISTWISE_RERANKER_MIN_GROUP_SIZE=2": "there is no such limit to set",
}


def by_name(table: dict[str, str]) -> dict[str, str]:
    return {entry.partition("=")[0]: value for names, value in table.items() for entry in names.split()}


def neutral_values(table: dict[str, str]) -> dict[str, str]:
    return dict(entry.split("=") for names in table for entry in names.split() if "=" in entry)


MAPPED = {direct.name: direct.key for direct in DIRECT} | by_name(DERIVED)
KNOWN = {*MAPPED, *RENAMED, *by_name(UNNEEDED), *by_name(UNSUPPORTED), "model_kwargs", "config"}
