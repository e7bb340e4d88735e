"""`from-swift` on scripts for ms-swift's `megatron` command."""

import json
import re

import pytest
from safetensors.torch import load_file

import qvltrain
from qvltrain.commands.from_swift import flags, megatron
from qvltrain.errors import UserError
from tests.commands.test_from_swift import convert  # noqa: F401
from tests.support.mixtures import write_mixture

# ruff: noqa: F811

FLAGS = "--model Qwen/Qwen3-VL-8B-Instruct --dataset d.jsonl"
SFT = f"NPROC_PER_NODE=8 megatron sft {FLAGS} --num_train_epochs 2"
STEPS = f"megatron sft {FLAGS} --train_iters 7"
MOE = f"{SFT} --model Qwen/Qwen3-VL-30B-A3B-Instruct"
LORA, MOE_LORA = f"{SFT} --tuner_type lora", f"{MOE} --tuner_type lora"
EMBEDDING = f"{SFT} --task_type embedding"
DPO = SFT.replace("megatron sft", "megatron rlhf")
GRPO = f"{DPO} --rlhf_type grpo --reward_funcs accuracy"
GKD = f"{DPO} --rlhf_type gkd --teacher_model Qwen/Qwen3-VL-32B-Instruct"
SLICED = "--tensor_model_parallel_size 2 --pipeline_model_parallel_size 2"

MAPPINGS = [
    (SFT, {"model.lora": None, "optim.lr": 1e-5, "batch.rows": 16, "data.drop_last": True, "trainer.max_epochs": 2}),
    (SFT, {"output_dir": "megatron_output/Qwen3-VL-8B-Instruct", "optim.betas": [0.9, 0.95], "trainer.devices": 8}),
    (LORA, {"optim.lr": 1e-4, "model.lora.rank": 8, "model.lora.dropout": 0.05, "checkpoint.merge_lora": True}),
    (f"{LORA} --save_safetensors false", {"checkpoint.merge_lora": False}),
    (f"{SFT} --adapters a", {"model.adapter": "a", "optim.lr": 1e-5}),
    (f"{SFT} {SLICED} --context_parallel_size 2 --global_batch_size 6", {"batch.rows": 6, "parallel.sequence": 2}),
    (f"{SFT} --micro_batch_size 2 --global_batch_size 32 --packing true --max_length 100", {"batch.tokens": 3200}),
    (f"{EMBEDDING} {SLICED} --micro_batch_size 3 --global_batch_size 12", {"batch.rows": 6}),
    (f"{EMBEDDING} --context_parallel_size 2 --micro_batch_size 2", {"batch.rows": 8}),
    (f"INFONCE_USE_BATCH=false {EMBEDDING} --global_batch_size 24", {"batch.rows": 24}),
    (f"{GRPO} {SLICED} --global_batch_size 64 --steps_per_generation 1", {"batch.rows": 8}),
    (GRPO, {"batch.rows": 2, "grpo.rollout.engine": "vllm", "data.truncation": "left"}),
    (f"{DPO} --global_batch_size 8 --beta 0.2", {"task": "dpo", "batch.rows": 8, "dpo.beta": 0.2}),
    (f"{GKD} --use_vllm false --lmbda 1", {"distill.lmbda": 0, "batch.rows": 16}),
    (f"{SFT} --lr 2e-5 --min_lr 2e-6 --lr_decay_style linear", {"optim.min_lr_ratio": 0.1, "optim.schedule": "linear"}),
    (f"{SFT} --lr_decay_style constant --lr_warmup_iters 3", {"optim.schedule": "constant", "optim.warmup_steps": 3}),
    (f"{SFT} --lr_warmup_fraction 0.1 --lr_warmup_iters 3", {"optim.warmup_ratio": 0.1, "optim.warmup_steps": 0}),
    (f"{SFT} --clip_grad 2 --adam_eps 1e-6 --no_save_optim", {"optim.clip": 2, "checkpoint.optimizer": False}),
    (f"{SFT} --optimizer sgd --sgd_momentum 0", {"optim.name": "sgd"}),
    (f"{SFT} --train_iters 7", {"trainer.max_steps": -1, "trainer.max_epochs": 2}),
    (f"{SFT} --train_iters 7 --streaming true", {"trainer.max_steps": 7, "trainer.max_epochs": 2}),
    (STEPS, {"trainer.max_steps": 7, "trainer.max_epochs": -1}),
    (f"{STEPS} --max_epochs 5 --save out --save_interval 9", {"trainer.max_epochs": 5, "checkpoint.every_n_steps": 9}),
    (f"{MOE} --moe_aux_loss_coeff 1e-3", {"model.router_loss": 6e-3}),
    (f"{MOE} --moe_aux_loss_coeff 1e-3 --moe_router_load_balancing_type none", {"model.router_loss": 0}),
    (f"{SFT} --moe_aux_loss_coeff 1e-3 --expert_model_parallel_size 4", {"model.router_loss": 0, "parallel.expert": 1}),
    (
        f"{MOE} --expert_model_parallel_size 4 --optimizer_cpu_offload",
        {"parallel.expert": 4, "parallel.offload": "all"},
    ),
    (f"{SFT} --optimizer_cpu_offload true", {"parallel.offload": "optimizer"}),
    (MOE_LORA, {"model.lora.targets": [], "model.freeze_parameters": []}),
    (f"{LORA} --model Qwen/Qwen3.5-35B-A3B", {"model.freeze_parameters": ["shared_expert_gate"]}),
    (f"{LORA} --model Qwen/Qwen3-30B-A3B --target_modules linear_fc2", {"model.lora.targets": ["down_proj"]}),
    (f"{LORA} --modules_to_save word_embeddings output_layer", {"model.full": ["embed_tokens", "lm_head"]}),
    (f"torchrun --nproc_per_node 4 swift/cli/_megatron/sft.py {FLAGS} --train_iters 1", {"model.lora": None}),
    (f"python -m swift.cli._megatron.main sft {FLAGS} --train_iters 1", {"model.lora": None}),
    (f"conda activate megatron\nswift export --to_mcore true\n/env/bin/{STEPS}", {"trainer.max_steps": 7}),
]


def test_flags_and_defaults_keep_their_meaning_and_none_vanishes(convert):
    for script, expected in MAPPINGS:
        job = convert(script)
        assert {key: job[key] for key in expected} == expected, script
        assert not job.notes("Unsupported"), script
        for flag in re.findall(r"--\w+", script.splitlines()[-1]):
            assert re.search(rf"#.*{flag}\b", job.text), (script, flag)


def test_what_would_change_the_result_is_named(convert):
    for script in (
        *(f"{MOE} --moe_expert_capacity_factor 2", f"{MOE} --moe_router_load_balancing_type seq_aux_loss"),
        *(f"{SFT} --lr_decay_style WSD", f"{SFT} --optimizer sgd", f"{SFT} --finetune false"),
        *(f"{MOE} --expert_model_parallel_size 2 --optimizer dist_muon", f"{SFT} --freeze_parameters visual.visual"),
        *(f"{SFT} --calculate_per_token_loss false", f"{DPO} --calculate_per_token_loss true"),
        *(f"{MOE_LORA} --target_modules all-linear all-router", f"{GRPO} --steps_per_generation 2"),
        *(f"{SFT} --model /gone --moe_aux_loss_coeff 0.1", f"{SFT} --megatron_extra_kwargs x"),
    ):
        assert script[script.rindex("--") :] in convert(script).notes("Unsupported")
    assert "--use_vllm true, the default" in convert(
        f"{GRPO} --tuner_type lora --quant_method bnb --quant_bits 4"
    ).notes("Unsupported")
    names = list(flags.by_name(megatron.UNSUPPORTED))
    notes = convert(f"{SFT} {' '.join(f'--{name} 7' for name in names)}").notes("Unsupported")
    assert re.findall(r"(?m)^# - --(\w+) 7: (?!qvltrain has nothing)", notes) == names


def test_differences_that_no_flag_asks_for_are_pointed_out(convert):
    assert "one adapter for the layers that it fuses" in convert(LORA).notes("Check")
    assert "dropout" in convert(f"{DPO} --tuner_type lora").notes("Check")
    assert "each layer" in convert(f"{MOE} --moe_aux_loss_coeff 1e-6").notes("Check")
    assert "last_round" in convert(f"{GRPO} --multi_turn_scheduler s").notes("Check")
    assert not convert(SFT).notes("Check")


@pytest.mark.parametrize(
    ("script", "message"),
    [
        (f"megatron pt {FLAGS}", "`megatron pt` is unsupported"),
        (f"megatron sft {FLAGS}", "neither --num_train_epochs nor --train_iters"),
        ("megatron sft --mcore_model m --dataset d", "megatron export --to_hf true"),
        (f"{GRPO} --use_ray true", "--use_ray: Ray's layouts are not read"),
        (f"{SFT} --context_parallel_size 3", "--context_parallel_size: 3 does not divide the 8 processes"),
        (f"{EMBEDDING} --global_batch_size 4", "a global batch of 4 cannot be divided among 8 processes"),
        (f"{SFT} --min_lr 1", "--min_lr 1: optim.min_lr_ratio"),
    ],
)
def test_a_script_that_cannot_be_converted_says_why(convert, script, message):
    with pytest.raises(UserError, match=re.escape(message)):
        convert(script)


@pytest.mark.slow
def test_a_converted_mixture_trains_the_layers_that_megatron_would(convert, tiny_model, sft_rows, tmp_path):
    model = write_mixture(tmp_path / "mixture", tiny_model)
    job = convert(
        f"megatron sft --model {model} --dataset {sft_rows} --train_iters 1 --global_batch_size 2 --tuner_type lora"
        " --target_modules linear_proj linear_fc1 --moe_aux_loss_coeff 0.5 --merge_lora false --report_to none"
    )
    result = qvltrain.fit(job.config, ["trainer.accelerator=cpu"])
    text = json.loads((model / "config.json").read_text())["text_config"]
    assert job["model.router_loss"] == 0.5 * text["num_hidden_layers"] / text["num_experts_per_tok"]
    assert result.metrics["router_loss"] > 0
    adapted = {name.split(".")[-3] for name in load_file(result.final / "adapter_model.safetensors")}
    assert adapted == {"o_proj", "experts", "linear_fc1"}
