"""`megatron sft` and `megatron rlhf`: their flags in the words of `swift`'s, and the few that have no such words."""

from qvltrain.commands.from_swift.draft import Draft
from qvltrain.commands.from_swift.job import Job
from qvltrain.commands.from_swift.models import model_config, model_of, model_type
from qvltrain.commands.from_swift.values import boolean, count, number, numbers, texts
from qvltrain.commands.from_swift.words import Word
from qvltrain.errors import UserError

# Megatron's flags, those of ms-swift 3 first, and what they are called from then on.
RENAMED = {
    **{"save": "output_dir", "save_interval": "save_steps", "eval_interval": "eval_steps"},
    **{"log_interval": "logging_steps", "max_epochs": "num_train_epochs", "load": "mcore_model"},
    **{"lr": "learning_rate", "lr_decay_style": "lr_scheduler_type", "clip_grad": "max_grad_norm"},
    **{"lr_warmup_fraction": "warmup_ratio", "adam_eps": "adam_epsilon", "no_save_optim": "save_only_model"},
    **{"context_parallel_size": "sequence_parallel_size", "optimizer": "megatron_optimizer"},
}
# Its modules, and transformers' for the same weights.
MODULES = {
    "linear_qkv": ["q_proj", "k_proj", "v_proj"],
    "linear_proj": ["o_proj"],
    "linear_fc1": ["gate_proj", "up_proj"],
    "linear_fc2": ["down_proj"],
    "in_proj": ["in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a"],
    "in_proj_qkvz": ["in_proj_qkv", "in_proj_z"],
    "in_proj_ba": ["in_proj_b", "in_proj_a"],
    "word_embeddings": ["embed_tokens"],
    "output_layer": ["lm_head"],
    "router": ["mlp.gate"],
}
# Of the published mixtures: the layers, and the experts that a token picks.
MIXTURES = {"30b-a3b": (48, 8), "235b-a22b": (94, 8), "35b-a3b": (40, 8), "122b-a10b": (48, 8), "397b-a17b": (60, 10)}
BY_NAME = "target_regex freeze_parameters freeze_parameters_regex trainable_parameters trainable_parameters_regex"

UNNEEDED = {
    "micro_batch_size": "batch.micro_tokens sizes every pass",
    "tensor_model_parallel_size pipeline_model_parallel_size expert_model_parallel_size expert_tensor_parallel_size"
    " sequence_parallel virtual_pipeline_model_parallel_size pipeline_model_parallel_layout"
    " decoder_first_pipeline_num_layers decoder_last_pipeline_num_layers account_for_embedding_in_pipeline_split"
    " account_for_loss_in_pipeline_split microbatch_group_size_per_vp_stage use_distributed_optimizer"
    " use_megatron_fsdp data_parallel_sharding_strategy optimizer_cpu_offload optimizer_offload_fraction"
    " offload_bridge": "parallel.strategy shards as much as memory demands, which `qvltrain plan` predicts",
    "recompute_granularity recompute_method recompute_num_layers recompute_modules moe_layer_recompute"
    " vit_gradient_checkpointing_kwargs": "model.recompute recomputes as much as memory demands",
    "attention_backend use_flash_attn vit_attn_impl masked_softmax_fusion bias_dropout_fusion bias_activation_fusion"
    " apply_rope_fusion gradient_accumulation_fusion no_gradient_accumulation_fusion cross_entropy_loss_fusion"
    " cross_entropy_fusion_impl moe_grouped_gemm moe_permute_fusion mlp_padding_free optimizer_cuda_graph"
    " linear_decoupled_in_proj": "the fastest kernels for the card are chosen at start-up",
    "overlap_grad_reduce overlap_param_gather overlap_param_gather_with_optimizer_step overlap_p2p_comm batch_p2p_comm"
    " align_grad_reduce align_param_gather tp_comm_overlap cp_comm_type cp_partition_mode nccl_comm_warmup"
    " moe_shared_expert_overlap moe_token_dispatcher_type moe_enable_deepep": "the strategy arranges the communication",
    "use_precision_aware_optimizer main_grads_dtype main_params_dtype exp_avg_dtype exp_avg_sq_dtype moe_router_dtype"
    " accumulate_allreduce_grads_in_fp32 attention_softmax_in_fp32": "trainer.precision decides what is rounded",
    "no_save_rng no_load_rng no_load_optim async_save use_persistent_ckpt_worker load_safetensors bridge_backend"
    " use_cpu_initialization": "models are read as safetensors, and checkpoints have one form",
    "num_workers data_sharding manual_gc manual_gc_steps manual_gc_eval": "the loader and the loop tune themselves",
    "eval_iters": "validation covers every row",
    "tensorboard_dir tensorboard_queue_size log_rollout_offpolicy_metrics": "the logs are fixed, and lie in output_dir",
    "wandb_project wandb_exp_name": "wandb reads its WANDB_* variables, and the run is named after output_dir",
    "min_lr lr_warmup_iters train_iters moe_aux_loss_coeff merge_lora use_ray": "no effect in this job",
}
UNSUPPORTED = {
    "moe_expert_capacity_factor moe_pad_expert_input_to_capacity=false moe_token_drop_policy": (
        "no token is dropped, however many pick one expert"
    ),
    "moe_z_loss_coeff=0 moe_router_load_balancing_type=aux_loss": "the routers' only loss is model.router_loss",
    "mtp_num_layers=0 mtp_loss_scaling_factor": "multi-token prediction is not trained; an export keeps its weights",
    "fp8_format fp8_recipe fp8_param_gather=false fp4_format fp4_recipe fp4_param_gather=false": (
        "training stays in 16 bits; model.fp8 has a recipe of its own, for dense models"
    ),
    "lr_decay_iters lr_warmup_init=0 lr_wsd_decay_iters lr_wsd_decay_style": (
        "the rate warms up from 0, and decays until the last step"
    ),
    "weight_decay_incr_style=constant start_weight_decay end_weight_decay apply_wd_to_qk_layernorm=false": (
        "the decay is constant, and spares all norms"
    ),
    "sgd_momentum=0": "SGD has no momentum",
    "finetune=true": "the run starts at step 0, without Megatron's optimiser state",
    "mcore_model mcore_adapter mcore_ref_model mcore_ref_adapter adapter_load ref_load ref_adapter_load": (
        "Megatron's checkpoints do not load; convert it with `megatron export --to_hf true`"
    ),
    "router_replay_mode=disabled": "grpo.router_replay_mode: R3 replays the routing of the built-in engine only",
    "reference_free=false f_divergence_type=reverse_kl": "docs/preference.md lists the losses",
}


def translate(draft: Draft) -> None:
    """Rewrites the job, so that it means to `swift` what it meant to `megatron`."""
    job = draft.job
    for theirs, ours in RENAMED.items():
        _rename(job, theirs, ours)
    if job.get("use_ray", boolean):
        raise job.error("use_ray", "Ray's layouts are not read; write the job as a plain `megatron` command")
    if "model" not in job.given:
        advice = "; make one of Megatron's checkpoint with `megatron export --to_hf true`"
        raise UserError(f"{job.place}: the command has no --model{advice * ('mcore_model' in job.given)}")
    per_token = job.verb == "sft" and job.get("task_type", default="causal_lm") == "causal_lm"
    draft.unneeded |= UNNEEDED
    draft.impossible |= UNSUPPORTED
    draft.impossible[f"calculate_per_token_loss={str(per_token).lower()}"] = "the task decides the mean"

    # The rate is chosen before an adapter turns full tuning into LoRA.
    full = job.get("tuner_type", default="full") == "full"
    job.implied |= {"tuner_type": "full", "learning_rate": "1e-5" if full else "1e-4"}
    if full and (job.get("adapters", texts) or job.get("ref_adapters", texts)):
        _restate(job, "tuner_type", "lora")
    if "modules_to_save" in job.given:
        _restate(job, "modules_to_save", *_as_transformers(job.get("modules_to_save", texts)))
    # Every step is full. Megatron carries an epoch's last rows over to the next.
    job.implied |= {"dataloader_drop_last": "true", "use_vllm": "true"}
    job.implied["output_dir"] = f"megatron_output/{job.get('model').rstrip('/').rpartition('/')[2]}"
    _translate_schedule(job)
    if job.get("rlhf_type") == "gkd" and not job.get("use_vllm", boolean) and job.get("lmbda", number) != 0:
        _restate(job, "lmbda", "0")
        job.remarks.append("Without vLLM, Megatron's GKD never samples, so distill.lmbda is 0.")


def _translate_schedule(job: Job) -> None:
    # Megatron warms up to a constant rate too.
    if job.get("lr_scheduler_type") == "constant":
        _restate(job, "lr_scheduler_type", "constant_with_warmup")
    if "warmup_ratio" not in job.given:
        _rename(job, "lr_warmup_iters", "warmup_steps")
    # The epochs overrule the steps, unless the data's length is unknown.
    if "train_iters" in job.given and ("num_train_epochs" not in job.given or job.get("streaming", boolean)):
        _rename(job, "train_iters", "max_steps")
        _rename(job, "num_train_epochs", "max_epochs")
    elif "num_train_epochs" not in job.given:
        raise UserError(f"{job.place}: the command has neither --num_train_epochs nor --train_iters")


def map_rest(draft: Draft, processes: int) -> int:
    """Call it after the shared mappings. Returns the number of processes that the task's batch is to count."""
    job = draft.job
    _map_optimiser(draft)
    _map_weights(draft)
    if model_of(job).mixture or model_type(job) is None:
        _map_balance_loss(draft)
        if (experts := job.get("expert_model_parallel_size", count, 1)) > 1 and draft.values["optim.name"] != "muon":
            draft.set("parallel.expert", experts, "expert_model_parallel_size")
    if job.get("optimizer_cpu_offload", boolean) and draft.values["optim.name"] != "muon":
        # Offloading the optimiser alone is ZeRO's, which does not divide the experts.
        offload = "all" if "parallel.expert" in draft.values else "optimizer"
        why = "Remove it if `qvltrain plan` finds that the job fits without."
        draft.set("parallel.offload", offload, "optimizer_cpu_offload optimizer_offload_fraction", why)
    if draft.values["task"] == "grpo" and "multi_turn_scheduler" in job.given and "loss_scale" not in job.given:
        job.remarks.append("Megatron's default --loss_scale is last_round; here every turn's completion is trained.")
    return _translate_batch(job, processes, draft.values["task"] == "embedding")


def _translate_batch(job: Job, processes: int, pooled: bool) -> int:
    """A step is the global batch on any layout. Only in-batch negatives depend on how it is divided."""
    sequence, rows = job.get("sequence_parallel_size", count, 1), job.get("global_batch_size", count, 16)
    if processes % sequence:
        raise job.error("sequence_parallel_size", f"{sequence} does not divide the {processes} processes")
    if not (pooled and job.get("INFONCE_USE_BATCH", boolean, True)):
        _rename(job, "global_batch_size", "per_device_train_batch_size")
        job.implied |= {"per_device_train_batch_size": str(rows), "gradient_accumulation_steps": "1"}
        return sequence
    slices = job.get("tensor_model_parallel_size", count, 1) * job.get("pipeline_model_parallel_size", count, 1)
    ranks, micro = processes // (slices * sequence), job.get("micro_batch_size", count, 1)
    if processes % (slices * sequence) or rows % (micro * ranks):
        layout = f"{processes} processes, of which {slices * sequence} share each micro-batch of {micro}"
        raise UserError(f"{job.place}: a global batch of {rows} cannot be divided among {layout}")
    _rename(job, "micro_batch_size", "per_device_train_batch_size")
    _rename(job, "global_batch_size", "gradient_accumulation_steps")
    _restate(job, "gradient_accumulation_steps", str(rows // (micro * ranks)))
    return ranks * sequence


def _map_optimiser(draft: Draft) -> None:
    job, flag = draft.job, "megatron_optimizer"
    name = draft.choose(flag, {"adam": "adamw", "sgd": "sgd", "muon": "muon", "dist_muon": "muon"}, "adam")
    draft.set("optim.name", name, flag)
    if name == "muon":
        draft.refuse(flag, "here Muon has Nesterov momentum 0.95, a fifth of Megatron's default step, and no experts")
    elif name == "sgd" and "sgd_momentum" not in job.given:
        draft.refuse(flag, "here SGD has no momentum, where Megatron's has 0.9")
    floor, rate = job.get("min_lr", number), job.get("learning_rate", number)
    if floor is not None and rate and draft.values["optim.schedule"] != "constant":
        draft.set("optim.min_lr_ratio", float(f"{floor / rate:.12g}"), "min_lr")


def _map_weights(draft: Draft) -> None:
    job = draft.job
    for name in BY_NAME.split():
        if any(name in sources for sources in draft.sources.values()):
            draft.refuse(name, "it was copied, but names Megatron's modules; write transformers' names in its place")
    if not {"model.lora", "model.adapter"} & draft.values.keys():
        return
    merged = job.get("merge_lora", boolean, job.get("save_safetensors", boolean, True))
    draft.set("checkpoint.merge_lora", merged, "merge_lora save_safetensors")
    if draft.values["task"] in ("dpo", "kto") and job.get("lora_dropout", number, 0.05):
        job.remarks.append("Megatron keeps LoRA's dropout on in this task; here it is off.")
    if "model.lora.targets" in draft.values:
        _map_targets(draft)


def _map_targets(draft: Draft) -> None:
    job, named, kind = draft.job, draft.values["model.lora.targets"], model_type(draft.job)
    if routers := {"all-router", "router"} & set(job.get("target_modules", texts, [])):
        draft.refuse("target_modules", "routers take no adapter; model.full: [mlp.gate] trains them whole")
    named = [name for name in named if name not in routers]
    # The tower is transformers' there too, and its MLPs share their names with Megatron's.
    has_tower = kind is None or kind.startswith(("qwen3_vl", "qwen3_5"))
    in_tower = [name for name in named if name in ("linear_fc1", "linear_fc2") and has_tower]
    draft.set("model.lora.targets", _as_transformers(named) + in_tower, "target_modules")
    # To Megatron, experts are linear layers, and the shared expert's gate is none.
    if kind == "qwen3_5_moe" and not named:
        draft.set("model.freeze_parameters", ["shared_expert_gate"])
    elif "model.freeze_parameters" in draft.values:
        draft.unset("model.freeze_parameters")
    if not named or any(len(MODULES.get(name, [])) > 1 for name in named):
        job.remarks.append(
            "Megatron has one adapter for the layers that it fuses, such as q_proj, k_proj and v_proj. Here each has "
            "its own, of the same rank; only an expert's gate_proj and up_proj share one."
        )


def _map_balance_loss(draft: Draft) -> None:
    """Megatron sums E Σ f P / picks over the layers. Ours is E Σ f P, of the layers' means."""
    job, name = draft.job, "moe_aux_loss_coeff"
    if job.get("moe_router_load_balancing_type", texts) == ["none"]:
        draft.set("model.router_loss", 0.0, "moe_router_load_balancing_type")
        return
    if not (weight := sum(job.get(name, numbers, []))):
        return
    config = model_config(job) or {}
    layers, picks = config.get("num_hidden_layers"), config.get("num_experts_per_tok")
    if not config:
        layers, picks = next((sizes for size, sizes in MIXTURES.items() if size in job.get("model").lower()), (0, 0))
    if not (isinstance(layers, int) and isinstance(picks, int) and picks):
        draft.refuse(name, "set model.router_loss to it, times the model's layers, over the experts that a token picks")
        return
    why = f"{weight:g} x {layers} layers / {picks} experts for a token."
    draft.set("model.router_loss", float(f"{weight * layers / picks:.12g}"), name, why)
    job.remarks.append(
        "Megatron balances each layer in each micro-batch; model.router_loss balances their mean over the step. It "
        "costs a third to a half more FLOPs, so set it to 0 if it is too small to matter."
    )


def _as_transformers(modules: list[str]) -> list[str]:
    return [ours for theirs in modules for ours in MODULES.get(theirs, [theirs])]


def _rename(job: Job, theirs: str, ours: str) -> None:
    if theirs in job.given:
        job.given[ours], job.spelling[ours] = job.given.pop(theirs), job.spelling.pop(theirs)


def _restate(job: Job, name: str, *values: str) -> None:
    if name in job.given:
        job.given[name] = [Word.join(job.given[name]).saying(value) for value in values]
    else:
        job.implied[name] = " ".join(values)
