"""`qvltrain from-swift`."""

import functools
import json
import re
import shutil
import subprocess
import sys

import pytest
import yaml

import qvltrain
from qvltrain.commands.from_swift import flags
from qvltrain.commands.from_swift.convert import convert_script
from qvltrain.commands.from_swift.models import MODELS
from qvltrain.config import load_config
from qvltrain.errors import UserError
from qvltrain.models.registry import FAMILIES
from tests.support import ROOT, metrics, mixed_rows, run_cli, write_rows
from tests.support.swift_rows import JOBS, pair_rows, prompt_rows

SFT = "swift sft --model m --dataset d.jsonl"
EMBEDDING = f"{SFT} --task_type embedding --loss_type infonce"
RERANKER = f"{SFT} --task_type generative_reranker"
GRPO = "swift rlhf --rlhf_type grpo --model m --dataset d.jsonl --reward_funcs accuracy --per_device_train_batch_size 8"
DPO = "swift rlhf --model m --dataset d.jsonl"
KTO, SIMPO = f"{DPO} --rlhf_type kto", f"{DPO} --rlhf_type simpo"
GKD = f"{DPO} --rlhf_type gkd --teacher_model t"
MOE = "swift sft --model Qwen/Qwen3-VL-30B-A3B-Instruct --dataset d.jsonl"
TEXT_MOE = "swift sft --model Qwen/Qwen3-30B-A3B --dataset d.jsonl"
BNB = "--quant_method bnb --quant_bits 4"
COLOCATED, SERVER = f"{GRPO} --use_vllm true --vllm_mode colocate", f"{GRPO} --use_vllm true --vllm_mode server"


class Converted:
    def __init__(self, text):
        self.text, self.config = text, load_config(yaml.safe_load(text))

    def __getitem__(self, key):
        return functools.reduce(getattr, key.split("."), self.config)

    def notes(self, heading):
        block = re.search(rf"(?m)^# {heading}:\n((?:# [- ] .*\n)+)", self.text)
        return block[1].replace("\n#   ", " ") if block else ""


@pytest.fixture
def convert(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def convert(script):
        (tmp_path / "job.sh").write_bytes(script if isinstance(script, bytes) else script.encode())
        return Converted(convert_script("job.sh"))

    return convert


EXPECTED = {
    "sft-8b-two-nodes": {
        **{"task": "sft", "model.lora": None, "model.freeze": ["vision", "aligner"], "batch.tokens": 2 * 8 * 24576},
        **{"parallel.strategy": "zero3", "parallel.sequence": 2, "trainer.devices": 8, "trainer.num_nodes": 2},
        **{"data.system": "You are a helpful assistant.", "checkpoint.optimizer": False, "optim.warmup_ratio": 0.05},
    },
    "embedding-2b-mrl": {
        **{"task": "embedding", "batch.rows": 16 * 8, "embedding.mrl_dims": {1024: 1.0}, "model.lora": None},
        **{"data.val_ratio": 0.02, "data.image_max_tokens": 1800, "trainer.max_epochs": 5, "optim.lr": 5e-5},
    },
    "grpo-32b-colocate": {
        **{"task": "grpo", "model.path": "models/sft", "batch.rows": 1, "grpo.num_generations": 16},
        **{"trainer.num_nodes": 2, "trainer.devices": 8, "grpo.rollout.engine": "vllm", "grpo.plugins": ["plugin.py"]},
    },
}


@pytest.mark.parametrize("job", EXPECTED)
def test_reported_jobs_convert_and_no_setting_vanishes(job):
    converted = Converted(convert_script(JOBS / f"{job}.sh"))
    assert {key: converted[key] for key in EXPECTED[job]} == EXPECTED[job]
    assert not converted.notes("Unsupported")
    for name in re.findall(r"--\w+|\b(?!START)[A-Z_]+(?==)", (JOBS / f"{job}.sh").read_text()):
        assert re.search(rf"#.*{name}\b", converted.text), name
    assert ("the pool of negatives" in converted.text) == job.startswith("embedding")


@pytest.mark.slow
@pytest.mark.parametrize("job", EXPECTED)
def test_reported_jobs_train_on_two_devices(job, tiny_model, tmp_path):
    rows = {"train": mixed_rows(tmp_path, 12), "pairs": pair_rows(tmp_path, 100), "prompts": prompt_rows(tmp_path, 100)}
    for name, made in rows.items():
        write_rows(tmp_path / f"{name}.jsonl", made)
    shutil.copy(JOBS / "plugin.py", tmp_path)
    (tmp_path / "run.yaml").write_text(run_cli("from-swift", JOBS / f"{job}.sh", check=True).stdout)
    smaller = [f"model.path={tiny_model}", "trainer.devices=2", "trainer.num_nodes=1", "trainer.max_steps=2"]
    smaller += {
        "sft": [],
        "embedding": ["batch.rows=8", "embedding.mrl_dims={}", "embedding.mrl_dims.32=1"],
        "grpo": ["grpo.max_completion_length=6", "grpo.rollout=null", "grpo.rollout.engine=builtin"],
    }[EXPECTED[job]["task"]]
    smaller += ["trainer.accelerator=cpu", "trainer.max_epochs=2", "output_dir=run"]
    ran = run_cli("fit", "--config", "run.yaml", *smaller, cwd=tmp_path)
    assert ran.returncode == 0, ran.stderr
    last = metrics(tmp_path / "run")[-1]
    assert last["step"] == 2 and last["grad_norm"] > 0
    assert (tmp_path / "run" / "final" / "model.safetensors").is_file()


def test_a_converted_lora_job_trains_unchanged(convert, tiny_model, sft_rows, tmp_path):
    job = convert(f"swift sft --model {tiny_model} --dataset {sft_rows} --max_steps 1 --use_cpu true --report_to none")
    result = qvltrain.fit(job.config)
    assert result.metrics["lr"] == 1e-4 and result.metrics["grad_norm"] > 0
    assert yaml.safe_load((result.final / "adapter_config.json").read_text())["r"] == 8


def test_it_imports_no_torch_and_runs_nothing(tmp_path):
    (tmp_path / "job.sh").write_text(f"touch a\nOUT=$(touch b)`touch c`\n{SFT} --output_dir $OUT > d\n")
    program = (
        "import sys; from qvltrain.cli import main; main(['from-swift', 'job.sh']); sys.exit('torch' in sys.modules)"
    )
    ran = subprocess.run(
        [sys.executable, "-c", program], cwd=tmp_path, env={"PYTHONPATH": str(ROOT)}, capture_output=True, text=True
    )
    assert ran.returncode == 0 and "only running the script gives $(touch b)" in ran.stdout
    assert [path.name for path in tmp_path.iterdir()] == ["job.sh"]


def test_defaults_are_those_of_ms_swift(convert):
    expected = {"model.lora.rank": 8, "model.lora.alpha": 32, "model.lora.dropout": 0.05, "optim.lr": 1e-4}
    expected |= {"batch.rows": 16, "trainer.max_epochs": 3, "data.max_length": 262144, "data.on_bad_row": "skip"}
    expected |= {"trainer.devices": 1, "trainer.log_every_n_steps": 5, "output_dir": "output/m"}
    job = convert(SFT)
    assert {key: job[key] for key in expected} == expected
    assert convert(f"{SFT} --tuner_type full")["optim.lr"] == 1e-5


def test_preference_jobs_keep_the_defaults_of_ms_swift(convert):
    expected = {"task": "dpo", "dpo.beta": 0.1, "data.loss_scale": "last_round", "model.lora.dropout": 0}
    assert {key: convert(DPO)[key] for key in expected} == expected
    assert convert(f"{DPO} --adapters a")["dpo.reference"] == "base"
    assert (convert(SIMPO)["dpo.beta"], convert(f"{DPO} --rlhf_type cpo --loss_type simpo")["dpo.beta"]) == (2, 0.1)


# A job, and what its last flag (or, where it starts with one, its first variable) must come to.
MAPPINGS = [
    (f"{SFT} --logging_steps 7", "trainer.log_every_n_steps", 7),
    (f"{SFT} --task_type embedding", "task", "embedding"),
    (f"{GRPO} --rlhf_type grpo", "task", "grpo"),
    (f"{SFT} --model a/b", "model.path", "a/b"),
    (f"{SFT} --use_dora true", "model.lora.use_dora", True),
    (f"{SFT} --use_rslora true", "model.lora.use_rslora", True),
    (f"{SFT} --lorap_lr_ratio 16", "optim.lorap_lr_ratio", 16),
    (f"{SFT} --target_regex '.*q_proj'", "model.lora.target_regex", ".*q_proj"),
    (f"{SFT} --target_regex '.*qkv'", "model.freeze", []),
    (f"{SFT} --modules_to_save all-norm lm_head", "model.full", ["*norm*", "lm_head"]),
    (f"{SFT} --new_special_tokens '<a>' '~b' '<a>'", "model.new_tokens", ["<a>", "~b"]),
    (f"{SFT} --tuner_type full --freeze_parameters model.layers.1", "model.freeze_parameters", ["model.layers.1*"]),
    (f"{SFT} --tuner_type full --trainable_parameters_regex norm", "model.trainable_parameters_regex", "norm"),
    (f"{SFT} --tuner_type full --freeze_parameters_regex mlp", "model.freeze_parameters_regex", "mlp"),
    (f"{SFT} --tuner_type full --trainable_parameters lm_head", "model.trainable_parameters", ["lm_head*"]),
    (f"{SFT} --adapters out/last", "model.adapter", "out/last"),
    (f"{SFT} --tuner_type full --resume_from_checkpoint c", "model.path", "c"),
    (f"{SFT} --resume_from_checkpoint c --resume_only_model true", "model.adapter", "c"),
    (f"{SFT} --tuner_type full", "model.lora", None),
    (f"{SFT} {BNB}", "model.quantize", "nf4"),
    (f"{SFT} --quant_bits 4 --quant_method bnb", "model.quantize", "nf4"),
    (f"{SFT} {BNB} --bnb_4bit_quant_type nf4", "model.quantize", "nf4"),
    (f"{SFT} {BNB} --bnb_4bit_use_double_quant true", "model.quantize", "nf4"),
    (f"{SFT} {BNB} --deepspeed zero2_offload", "parallel.strategy", "ddp"),
    (f"{SFT} {BNB} --deepspeed zero3_offload", "parallel.strategy", "fsdp"),
    (f"{SFT} {BNB} --deepspeed zero.json", "parallel.deepspeed", None),
    (f"{SFT} --target_modules q_proj v_proj", "model.lora.targets", ["q_proj", "v_proj"]),
    (f"{SFT} --target_modules q_proj qkv", "model.freeze", []),
    (f"{SFT} --freeze_vit false", "model.freeze", ["aligner"]),
    (f"{SFT} --no_freeze_aligner", "model.freeze", ["vision"]),
    (f"{SFT} --freeze_vit False --freeze_llm", "model.freeze", ["aligner", "language"]),
    (f"{SFT} --gradient_checkpointing false", "model.recompute", "none"),
    (f"{SFT} --gradient_checkpointing false --vit_gradient_checkpointing true", "model.recompute", "auto"),
    (f"{SFT} --gradient_checkpointing false --fsdp fsdp2", "model.recompute", "auto"),
    (f"{SFT} --dataset 'a.jsonl#10' b#20", "data.train", ["a.jsonl#10", "b#20"]),
    (f"{SFT} --split_dataset_ratio 0.1", "data.val_ratio", 0.1),
    (f"{SFT} --val_dataset v w", "data.val", ["v", "w"]),
    (f"{SFT} --max_length=99", "data.max_length", 99),
    (f"{SFT} --truncation-strategy right", "data.truncation", "right"),
    (f"{SFT} --strict true", "data.on_bad_row", "error"),
    (rf"{SFT} --system 'a: ${{b}}\n# c'", "data.system", "a: ${b}\n# c"),
    (f"{SFT} --loss_scale last_round+hermes", "data.loss_scale", "last_round+hermes"),
    (f"{SFT} --train_dataloader_shuffle false --dataset_shuffle false", "data.shuffle", False),
    (f"{SFT} --train_dataloader_shuffle false", "data.shuffle", True),
    (f"IMAGE_MIN_TOKEN_NUM=8 {SFT}", "data.image_min_tokens", 8),
    (f"MIN_PIXELS=9000 {SFT}", "data.image_min_tokens", 8),
    (f"IMAGE_MAX_TOKEN_NUM=64 MAX_PIXELS=1003520 {SFT}", "data.image_max_tokens", 64),
    (f"MAX_PIXELS=1003520 {EMBEDDING}", "data.image_max_tokens", 980),
    (f"{SFT} --max_pixels 65536", "data.image_max_tokens", 64),
    (f"VIDEO_MIN_TOKEN_NUM=16 {SFT}", "data.video_min_tokens", 16),
    (f"VIDEO_MIN_PIXELS=4096 {SFT}", "data.video_min_tokens", 4),
    (f"VIDEO_MAX_TOKEN_NUM=256 {SFT}", "data.video_max_tokens", 256),
    (f"VIDEO_MAX_PIXELS=50176 {SFT}", "data.video_max_tokens", 128),
    (f"MODEL_SEQ_LEN=1000 {SFT}", "data.video_total_tokens", 900),
    (f"{SFT} --per_device_train_batch_size 3", "batch.rows", 18),
    (f"{SFT} --gradient_accumulation_steps 5", "batch.rows", 5),
    (f"NPROC_PER_NODE=4 {SFT} --sequence_parallel_size 2", "batch.rows", 8),
    (f"NNODES=3 NPROC_PER_NODE=2 {SFT} --gradient_accumulation_steps 5", "batch.rows", 30),
    (f"NPROC_PER_NODE=2 {EMBEDDING} --per_device_train_batch_size 3", "batch.rows", 6),
    (f"INFONCE_USE_BATCH=false {EMBEDDING} --gradient_accumulation_steps 3", "batch.rows", 3),
    (f"{SFT} --max_length 100 --packing true", "batch.tokens", 1600),
    (f"{SFT} --packing true --packing_length 10", "batch.tokens", 160),
    (f"NPROC_PER_NODE=2 {GRPO} --gradient_accumulation_steps 3", "batch.rows", 6),
    (f"{GRPO} --num_generations 16 --steps_per_generation 4", "batch.rows", 2),
    (f"{GRPO} --num_generations 16 --generation_batch_size 48", "batch.rows", 3),
    (f"{SFT} --optim sgd", "optim.name", "sgd"),
    (f"{SFT} --optim sgd --optimizer muon", "optim.name", "muon"),
    (f"{SFT} --optim sgd --optimizer multimodal", "optim.name", "sgd"),
    (f"{SFT} --optimizer muon --deepspeed zero2_offload", "parallel.strategy", "auto"),
    (f"{SFT} --adam_beta1 0.8", "optim.betas", [0.8, 0.95]),
    (f"{SFT} --adam_beta2 0.999", "optim.betas", [0.9, 0.999]),
    (f"{SFT} --lr_scheduler_type constant_with_warmup", "optim.schedule", "constant"),
    (f"{SFT} --warmup_ratio 0.1 --lr_scheduler_type constant", "optim.warmup_ratio", 0),
    (f"""{SFT} --learning_rate 4 --lr_scheduler_kwargs '{{"min_lr": 1}}'""", "optim.min_lr_ratio", 0.25),
    (f"{SFT} --warmup_ratio 0.1", "optim.warmup_ratio", 0.1),
    (f"{SFT} --warmup_steps 0.2", "optim.warmup_ratio", 0.2),
    (f"{SFT} --warmup_steps 7", "optim.warmup_steps", 7),
    (f"{SFT} --deepspeed zero0", "parallel.strategy", "ddp"),
    (f"{SFT} --deepspeed zero2_offload", "parallel.offload", "optimizer"),
    (f"{SFT} --deepspeed zero3_offload", "parallel.offload", "all"),
    (f"""{SFT} --deepspeed '{{"zero_optimization": {{"stage": 2}}}}'""", "parallel.strategy", "zero2"),
    (f"{SFT} --deepspeed ds.json", "parallel.deepspeed", "ds.json"),
    (f"{SFT} --fsdp fsdp2", "parallel.strategy", "fsdp"),
    (f"NNODES=3 {SFT}", "trainer.num_nodes", 3),
    (f"CUDA_VISIBLE_DEVICES=2,3 {SFT}", "trainer.devices", 2),
    (f"{SFT} --use_cpu true", "trainer.accelerator", "cpu"),
    (f"{SFT} --torch_dtype float16", "trainer.precision", "16-mixed"),
    (f"{SFT} --torch_dtype float32 --bf16 true", "trainer.precision", "bf16-mixed"),
    (f"{SFT} --torch_dtype float32 --fp16 false", "trainer.precision", "32-true"),
    (f"{SFT} --num_train_epochs 1 --max_steps 50", "trainer.max_epochs", -1),
    (f"{SFT} --num_train_epochs 2.0", "trainer.max_epochs", 2),
    (f"{SFT} --max_epochs 1", "trainer.max_epochs", 1),
    (f"{SFT} --val_dataset v --eval_steps 9", "trainer.val_check_interval", 9),
    (f"{SFT} --val_dataset v --save_steps 8", "trainer.val_check_interval", 8),
    (f"{SFT} --val_dataset v --eval_strategy epoch", "trainer.val_check_interval", None),
    (f"{SFT} --report_to wandb comet_ml", "trainer.logger", ["wandb", "comet"]),
    (f"{SFT} --disable_tqdm true", "trainer.enable_progress_bar", False),
    (f"{SFT} --save_strategy no", "checkpoint.every_n_steps", 0),
    (f"{SFT} --save_total_limit 3", "checkpoint.keep", 3),
    (f"{SFT} --save_only_model true", "checkpoint.optimizer", False),
    (f"{SFT} --val_dataset v --metric_for_best_model eval_loss", "checkpoint.monitor", "val/loss"),
    (f"{SFT} --val_dataset v --metric_for_best_model loss --greater_is_better false", "checkpoint.mode", "min"),
    (f"{SFT} --val_dataset v --predict_with_generate true", "validation.max_new_tokens", 64),
    (f"{GRPO} --max_completion_length 5 --max_new_tokens 9", "grpo.max_completion_length", 9),
    (f"{EMBEDDING} --loss_type contrastive", "embedding.loss", "contrastive"),
    (f"{RERANKER} --loss_type listwise_generative_reranker", "reranker.loss", "listwise"),
    (f"{GRPO} --loss_type dapo", "grpo.loss_type", "dapo"),
    (f"{GRPO} --beta 0.5", "grpo.beta", 0.5),
    (f"{DPO} --beta 0.5", "dpo.beta", 0.5),
    (f"{KTO} --beta 0.5", "kto.beta", 0.5),
    (f"{DPO} --loss_type ipo sft", "dpo.loss_type", ["ipo", "sft"]),
    (f"{DPO} --rlhf_type orpo", "dpo.loss_type", "orpo"),
    (f"{DPO} --rlhf_type cpo", "dpo.loss_type", "cpo"),
    (f"{KTO} --loss_type apo_zero_unpaired", "kto.loss_type", "apo_zero_unpaired"),
    (f"{GRPO} --adapters a --ref_adapters a", "grpo.reference", "start"),
    (f"{KTO} --tuner_type full --ref_model m", "kto.reference", "base"),
    (f"INFONCE_MASK_FAKE_NEGATIVE=True {EMBEDDING}", "embedding.false_negative_margin", 0.1),
    (f"INFONCE_FAKE_NEG_MARGIN=0.3 INFONCE_MASK_FAKE_NEGATIVE=1 {EMBEDDING}", "embedding.false_negative_margin", 0.3),
    (f"{GRPO} --reward_funcs format soft_overlong", "grpo.rewards", ["format", "length"]),
    (f"{SFT} --router_aux_loss_coef 1e-3", "model.router_loss", 0.001),
    (f"{MOE} --target_modules all-linear", "model.freeze_parameters", ["experts.gate_up_proj", "experts.down_proj"]),
    (f"{MOE} --target_parameters mlp.experts.down_proj", "model.freeze_parameters", ["experts.gate_up_proj"]),
    (
        f"{MOE} --target_modules q --target_parameters experts.down_proj",
        "model.lora.targets",
        ["q", "experts.down_proj"],
    ),
    (f"{MOE} --target_modules q_proj gate_proj up_proj down_proj", "model.lora.targets", ["q_proj"]),
    (f"{TEXT_MOE} --target_modules q_proj down_proj", "model.lora.targets", ["q_proj", "experts.down_proj"]),
    (f"{TEXT_MOE} --target_modules gate_proj up_proj", "model.lora.rank_pattern", {"experts.gate_up_proj": 16}),
    (GKD, "distill.teacher", "t"),
    (f"{GKD} --teacher_adapters a", "distill.teacher_adapter", "a"),
    (f"{GKD} --deepspeed zero2 --teacher_deepspeed zero3", "distill.teacher_sharded", True),
    (f"{GKD} {BNB}", "distill.teacher_quantize", "nf4"),
    (f"{GKD} --beta 1", "distill.beta", 1),
    (f"{GKD} --lmbda 0 --temperature 2", "distill.temperature", 2),
    (f"{GKD} --max_completion_length 7", "distill.max_completion_length", 7),
    (f"{GKD} --top_p 0.5", "distill.top_p", 0.5),
    (f"{GKD} --use_vllm true --vllm_mode colocate --sleep_level 1", "distill.rollout.sleep_level", 1),
    (f"{GKD} --use_vllm true --vllm_server_host node1", "distill.rollout.server_url", "http://node1:8000"),
    (f"{GRPO} --top_k -1", "grpo.top_k", 0),
    (f"{GRPO} --use_vllm false", "grpo.rollout.engine", "builtin"),
    (COLOCATED, "grpo.rollout.engine", "vllm"),
    (f"{SERVER} --vllm_server_host node1", "grpo.rollout.server_url", "http://node1:8000"),
    (f"{SERVER} --vllm_server_host node1 --vllm_server_port 9", "grpo.rollout.server_url", "http://node1:9"),
    (f"{SERVER} --vllm_server_base_url http://node2:1", "grpo.rollout.server_url", "http://node2:1"),
]


def test_each_combined_setting_reaches_its_key(convert):
    tried = set()
    for script, key, value in MAPPINGS:
        job = convert(script)
        assert job[key] == value, script
        variable = re.match(r"([A-Z_]+)=", script)
        written = variable[1] if variable else re.findall(r"--[\w-]+", script)[-1]
        assert re.search(rf"(?m)^ *\w+:.* # .*{written}\b", job.text), script
        tried.add(written.removeprefix("--").removeprefix("no_").replace("-", "_"))
    assert tried >= set(flags.by_name(flags.DERIVED))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--val_dataset v --eval_strategy no", "--eval_strategy no"),
        ("--val_dataset v --save_strategy no", "--save_strategy no"),
        ("--split_dataset_ratio 0.1 --evaluation_strategy no", "--evaluation_strategy no"),
        ("--split_dataset_ratio 0.1 --streaming true", "--streaming"),
    ],
)
def test_a_job_that_ms_swift_would_not_validate_holds_out_no_rows(convert, options, cause):
    job = convert(f"{SFT} {options} --eval_steps 9")
    assert (job["data.val"], job["data.val_ratio"], job["trainer.val_check_interval"]) == ([], 0, None)
    assert cause in job.notes("Check")
    assert options.split()[0] in job.notes("Unneeded")


JOB_OF_KIND = {
    **dict.fromkeys([None, "new LoRA", "new LoRA with dropout"], SFT),
    **dict.fromkeys(["DPO", "DPO with its own losses", "smoothed pairs"], DPO),
    **dict.fromkeys(["CPO", "simpo"], SIMPO),
    "KTO": KTO,
    "GKD": GKD,
    **dict.fromkeys(["embedding", "InfoNCE", "in-batch InfoNCE"], EMBEDDING),
    **dict.fromkeys(["reranker", "listwise reranker"], f"{RERANKER} --loss_type listwise_reranker"),
    "interleaved": f"{SFT} --interleave_prob 1",
    "GRPO": GRPO,
    "multi-turn GRPO": f"{GRPO} --multi_turn_scheduler s",
    "soft_overlong": f"{GRPO} --reward_funcs soft_overlong",
    "colocated vLLM": COLOCATED,
    "vLLM server": f"{SERVER} --vllm_server_host node1",
}
SAMPLES = {"integer": 2, "count": 2, "number": 0.5, "boolean": True, "text": "10", "texts": ["x"], "numbers": [2.0]}
SAMPLES |= {"mapping": {"a": "b"}, "mrl_dims": {8: 1.0}, "stopping_strategy": "all_exhausted", "scale_rewards": "none"}
SAMPLES |= {"QWENVL_BBOX_FORMAT": "new", "importance_sampling_level": "sequence", "INFONCE_USE_BATCH": False}
SAMPLES |= {"rollout_importance_sampling_mode": "token_mask", "rollout_importance_sampling_threshold": 3.0}
SAMPLES |= {"label_smoothing": 0.2}


def test_each_direct_setting_reaches_its_key(convert):
    for direct in flags.DIRECT:
        value = SAMPLES.get(direct.name, SAMPLES[direct.kind.__name__])
        word = re.sub(r"'?(\w+)'?:", r'"\1":', str(value[0] if isinstance(value, list) else value)).replace("'", '"')
        job = f"NPROC_PER_NODE=2 {JOB_OF_KIND[direct.only]}"
        script = f"{direct.name}='{word}' {job}" if direct.name.isupper() else f"{job} --{direct.name} '{word}'"
        written = yaml.safe_load(convert(script).text)
        assert functools.reduce(dict.get, direct.key.split("."), written) == value, script


def test_the_rest_is_named_as_unneeded_or_unsupported(convert):
    for heading, table in (("Unneeded", flags.UNNEEDED), ("Unsupported", flags.UNSUPPORTED)):
        by_value = ("template", "agent_template", "norm_bbox", "is_binary_loss_scale")
        names = [name for name in flags.by_name(table) if name not in by_value]
        written = [f"{name}=7" if name.isupper() else f"--{name} 7" for name in names]
        variables, options = (" ".join(w for w in written if w.startswith("--") == kind) for kind in (False, True))
        notes = convert(f"{variables} {SFT} {options}").notes(heading)
        assert [name for name in names if not re.search(rf"\b{name}\b", notes)] == []
    job = convert(f"NCCL_DEBUG=INFO {SFT} --use_galore false --lora_bias all --lora_rnak 4 --num_generations 2")
    assert re.findall(r"--\w+", job.notes("Unsupported")) == ["--lora_bias", "--lora_rnak"]
    assert "Did you mean lora_rank?" in job.notes("Unsupported")
    assert all(name in job.notes("Unneeded") for name in ("NCCL_DEBUG", "--use_galore", "--num_generations"))


@pytest.mark.parametrize(
    "script",
    [
        *(f"{SFT} --tuner_type adalora", f"{SFT} --save_strategy epoch", f"{SFT} --num_train_epochs 0.5"),
        *(f"{SFT} --loss_scale react", f"{SFT} --report_to swanlab", f"{SFT} --dataset ms::a/b", f"{SFT} --template x"),
        *(f"{SFT} --system gone.txt", f"{SFT} --save_steps 0.1", f"{SFT} --target_modules all-linear lm_head"),
        *(f"{GRPO} --loss_type sapo", f"{GRPO} --scale_rewards gdpo", f"{GRPO} --reward_funcs cosine"),
        *(f"{DPO} --loss_weights 1 2 --loss_type sigmoid bco_pair", f"{SIMPO} --loss_type hinge"),
        *(f"{DPO} --adapters a --ref_adapters b", f"{KTO} --ref_model other", f"{DPO} --loss_scale default"),
        *(f"{GRPO} --steps_per_generation 2", f"{SFT} --external_plugins p.py", f"{SFT} --deepspeed zero9"),
        *(f"{SFT} --optimizer muonclip", f"{GKD} --teacher_model deepseek-ai/DeepSeek-OCR"),
        *(f"{SFT} --quant_bits 4 --quant_method hqq", f"{SFT} --quant_bits 8 --quant_method bnb"),
        *(f"{SFT} {BNB} --bnb_4bit_quant_type fp4", f"{SFT} {BNB} --bnb_4bit_use_double_quant false"),
        *(f"{SFT} --tuner_type full --quant_bits 4 --quant_method bnb", f"{GRPO} {BNB} --use_vllm true"),
    ],
)
def test_a_value_without_a_counterpart_is_named(convert, script):
    assert script[script.rindex("--") :] in convert(script).notes("Unsupported")


FLAGS = "--model m --dataset d.jsonl --gradient_accumulation_steps 3"


@pytest.mark.parametrize(
    "script",
    [
        f"n=2\nexport NPROC_PER_NODE=$n\nnohup /env/bin/swift sft {FLAGS} > log 2>&1 &",
        f"conda activate swift\ncd swift\necho swift sft\nenv NPROC_PER_NODE=2 swift sft {FLAGS} | tee log",
        f"torchrun --nproc_per_node 2 --master_port=1 swift/cli/sft.py {FLAGS}",
        f"accelerate launch --num_processes 2 --num_machines 2 swift/cli/sft.py {FLAGS}",
        f"python -m torch.distributed.run --nproc-per-node=2 -m swift.cli.sft {FLAGS}",
        f'args=(\n  {FLAGS} # why\n)\nNPROC_PER_NODE=${{GPUS:-2}} swift sft "${{args[@]}}" "$@" $MORE',
        f'#SBATCH -N 2\n#SBATCH --partition=gpu\nsrun bash -c "NNODES=$SLURM_NNODES swift sft {FLAGS}"',
        f"CMD='swift sft {FLAGS}'\nmain() {{\n  NPROC_PER_NODE=2 $CMD\n}}\nmain",
        f"swift rollout --model m &\nNPROC_PER_NODE=2 swift sft {FLAGS}\nswift infer --adapters x",
        f"\ufeffNPROC_PER_NODE=2 \\\r\nswift sft \\\r\n  {FLAGS}\r\n",
        f"NPROC_PER_NODE=2 swift sft {FLAGS}".encode("utf-16"),
        f"#!/bin/bash\rNPROC_PER_NODE=2 swift sft {FLAGS}".encode("utf-16-le"),
        "swift sft flags.yaml --gradient_accumulation_steps 3",
        "swift sft --config flags.yaml --gradient_accumulation_step 3",
    ],
)
def test_ways_to_write_one_job(convert, tmp_path, script):
    settings = {"ENV": {"NPROC_PER_NODE": 2}, "model": "m", "dataset": ["d.jsonl"], "gradient_accumulation_steps": 9}
    (tmp_path / "flags.yaml").write_text(yaml.safe_dump(settings))
    job = convert(script)
    assert (job["batch.rows"], job["data.train"], job.notes("Unsupported")) == (6, ["d.jsonl"], "")


def test_what_a_script_leaves_open_is_named(convert, monkeypatch):
    monkeypatch.setenv("DATA", "/data")
    job = convert(
        "FPS=9\nsource env.sh\nif [ -d x ]; then rank=4; fi\nfor lr in 1e-3 1e-2; do\n"
        f"{SFT} --dataset $DATA/a --output_dir out/$(date +%F)/${{NAME}} --lora_rank $rank --learning_rate $lr\n"
        "  --seed 1\ndone"
    )
    assert (job["data.train"], job["output_dir"]) == (["/data/a"], "out/$(date +%F)/${NAME}")
    assert (job["data.video_fps"], job["seed"], job["optim.lr"], job["model.lora.rank"]) == (2, 42, 1e-3, 4)
    doubts = ["FPS is set but not exported", "env.sh", "DATA was taken", "gives $(date +%F)", "NAME is not set"]
    doubts += ["line 3 sets rank in a branch", "lr has its first value", "ms-swift never got --seed"]
    assert [doubt for doubt in doubts if doubt not in job.notes("Check")] == []


def test_files_and_model_kwargs_are_read(convert, tmp_path):
    (tmp_path / "prompt.txt").write_text("Line one.\nLine two.\n")
    job = convert(f"""#SBATCH -t 1:00:00\n{SFT} --system prompt.txt --model_kwargs '{{"fps_max_frames": 12}}'""")
    assert (job["data.system"], job["data.video_max_frames"], job["slurm.time"]) == (
        "Line one.\nLine two.\n",
        12,
        "1:00:00",
    )


def test_text_stays_text_and_secrets_stay_out(convert):
    job = convert(
        f"export WANDB_API_KEY=s3cret\n{SFT} --hub_token s3cret --run_name 'a\nseed: 1\u2028seed: 2' --model no"
    )
    assert (job["seed"], job["model.path"]) == (42, "no")
    assert "s3cret" not in job.text and "WANDB_API_KEY" in job.text and "--hub_token" in job.text


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("python train.py", "job.sh: no `sft` or `rlhf` command of `swift` or `megatron`"),
        ("swift pt --model m", "`swift pt` is unsupported"),
        ("\nswift rlhf --rlhf_type ppo", "job.sh:2: --rlhf_type ppo is unsupported"),
        ("swift sft --dataset d", "has no --model"),
        ("swift sft --model m", "has no --dataset"),
        (f"{SFT} --learning_rate fast", "--learning_rate: expected a number, got 'fast'"),
        (f"{SFT} --lora_dropout 1.5", "--lora_dropout 1.5: model.lora.dropout: must be below 1"),
        (f"NNODES=$HOW_MANY {SFT}", "NNODES: expected a number, got '$HOW_MANY' (HOW_MANY is not set). Export it"),
        (f"{SFT} --sequence_parallel_size 2", "2 does not divide the 1 processes"),
        (f"{GRPO} --per_device_train_batch_size 3", "8 does not divide the 3 completions"),
        (f"{EMBEDDING} --mrl_dims 64", "--mrl_dims: expected a JSON object"),
        ("swift sft gone.yaml", "gone.yaml: No such file"),
        (b"\n\xff", "job.sh:2: not UTF-8"),
    ],
)
def test_a_script_that_cannot_be_converted_says_why(convert, script, message):
    with pytest.raises(UserError, match=re.escape(message)):
        convert(script)


def test_the_flag_tables_of_the_migration_page_are_complete():
    page = (ROOT / "docs" / "migration.md").read_text()

    def rows(heading):
        section = page.partition(f"### {heading}\n")[2].partition("\n#")[0]
        cells = [line.split("|")[1:3] for line in section.splitlines() if line.startswith("| `")]
        return {name.removeprefix("--"): second for first, second in cells for name in re.findall("`(.+?)`", first)}

    assert {name: " ".join(re.findall("`(.+?)`", keys)) for name, keys in rows("Mapped").items()} == flags.MAPPED
    for heading, table in (("Unneeded", flags.UNNEEDED), ("Unsupported", flags.UNSUPPORTED)):
        reasons = {name: reason.replace("`", "").strip() for name, reason in rows(heading).items()}
        assert reasons == flags.by_name(table)


@pytest.mark.swift
def test_names_and_defaults_are_those_of_the_installed_ms_swift(convert):
    import dataclasses

    from swift.arguments import RLHFArguments, SftArguments

    fields = {field.name: field for kind in (RLHFArguments, SftArguments) for field in dataclasses.fields(kind)}
    earlier = {*flags.RENAMED, "overwrite_output_dir", "save_safetensors", "config"}
    earlier |= {"channels", "gc_collect_after_offload", "vllm_device", "num_infer_workers"}
    assert {name for name in flags.KNOWN if name.islower()} - earlier <= set(fields)
    # No real flag may pass for the abbreviation of another.
    others = sorted(set(fields) - flags.KNOWN)
    notes = convert(f"{SFT} {' '.join(f'--{name} 1' for name in others)}").notes("Unsupported")
    assert re.findall(r"--(\w+)(?: 1)?: qvltrain has nothing like it", notes) == others

    fields["temperature"] = RLHFArguments.__dataclass_fields__["temperature"]
    # These, like the rollout's keys, change no result, and keep our defaults.
    ours = ("torch_compile", "log_completions", "ddp_timeout")
    defaults = {
        direct: fields[direct.name].default
        for direct in flags.DIRECT
        if direct.name in fields and direct.name not in ours and "rollout." not in direct.key
    }
    expected = {direct: value for direct, value in defaults.items() if value not in (None, dataclasses.MISSING)}
    assert len(expected) > 20
    assert {direct: convert(JOB_OF_KIND[direct.only])[direct.key] for direct in expected} == expected


def test_the_scheduler_of_the_rollout_server_joins_the_job(convert):
    trainer = f"{SERVER} --vllm_server_host h --external_plugins reward.py both.py"
    assert "grpo.multi_turn_scheduler" in convert(trainer).notes("Check")
    job = convert(
        f"swift rollout --external_plugins both.py zoom.py --multi_turn_scheduler z --max_turns 5 &\n{trainer}"
    )
    assert (job["grpo.multi_turn_scheduler"], job["grpo.max_turns"]) == ("z", 5)
    assert job["grpo.plugins"] == ["reward.py", "both.py", "zoom.py"]


def test_values_and_flags_of_ms_swift_3(convert):
    sft = convert(f"{SFT} --loss_type channel_loss --channels a b --loss_scale last_round_with_ignore_empty_think")
    grpo = convert(f"{GRPO} --use_vllm true --num_infer_workers 8 --tensor_parallel_size 4 --scale_rewards False")
    assert sft["data.loss_scale"] == "last_round+ignore_empty_think"
    assert (grpo["grpo.rollout.tensor_parallel"], grpo["grpo.scale_rewards"]) == (4, "none")
    assert not sft.notes("Unsupported") + grpo.notes("Unsupported")


@pytest.mark.parametrize("flag", ["--agent_template react_en", "--is_binary_loss_scale true", "--logging_steps 0.01"])
def test_a_value_that_would_change_the_job_is_named(convert, flag):
    assert flag in convert(f"{SFT} {flag}").notes("Unsupported")


def test_ids_of_modelscope_are_pointed_out(convert):
    script = f"{SFT} data/train.jsonl swift/self-cognition#500 --model Qwen/Qwen3-4B"
    assert convert(script).notes("Check").startswith("# - swift/self-cognition: ")
    assert not convert(f"USE_HF=1 {script}").notes("Check")


def test_qwen3_5_has_templates_of_its_own(convert):
    assert not convert(f"{SFT} --template qwen3_5 --agent_template qwen3_5").notes("Unsupported")
    for flag in ("--template qwen3_vl", "--agent_template hermes"):
        assert flag in convert(f"{SFT} --model_type qwen3_5_moe {flag}").notes("Unsupported")


def test_a_model_of_another_family_is_named(convert, tmp_path):
    assert MODELS.keys() == FAMILIES.keys()
    (tmp_path / "local").mkdir()
    (tmp_path / "local" / "config.json").write_text('{"model_type": "gemma3"}')
    others = ["OpenGVLab/InternVL3-8B", "Qwen/Qwen2-VL-7B", "Qwen/Qwen3-Omni-30B-A3B", "Qwen/Qwen2-57B-A14B", "local"]
    others += ["deepseek-ai/DeepSeek-OCR", "Tencent-Hunyuan/HunyuanOCR", "lmms-lab/llava-onevision-qwen2-7b-ov"]
    ours = ["Qwen/Qwen3-0.6B", "Qwen/Qwen2.5-VL-3B", "Qwen/Qwen3.6-35B-A3B", "/runs/mine", "output/checkpoint-9"]
    ours += ["models/sft", "local/next", "me/tuned --model_type qwen3_vl", "/data/next/Qwen3-8B"]
    named = [
        "model_type" in convert(f"swift sft --model {name} --dataset d").notes("Unsupported") for name in others + ours
    ]
    assert named == [True] * len(others) + [False] * len(ours)


def test_a_model_that_cannot_be_judged_gets_a_note(convert):
    for name, noted in (("/runs/mine", True), ("models/sft", True), ("/models/Qwen3-8B", False)):
        assert (f"--model {name}: " in convert(f"{SFT} --model {name}").notes("Check")) == noted


def test_a_quantised_model_that_does_not_load_is_named(convert, tmp_path):
    for method in ("gptq", "fp8"):
        (tmp_path / method).mkdir()
        config = {"model_type": "qwen3", "quantization_config": {"quant_method": method}}
        (tmp_path / method / "config.json").write_text(json.dumps(config))
    others = ["Qwen/Qwen2.5-VL-72B-Instruct-GPTQ-Int4", "/models/Qwen3-8B-AWQ", "gptq"]
    ours = ["Qwen/Qwen3-8B-FP8", "unsloth/Qwen3-8B-bnb-4bit", "fp8"]
    named = ["quantised" in convert(f"{SFT} --model {name}").notes("Unsupported") for name in others + ours]
    assert named == [True] * len(others) + [False] * len(ours)


def test_qwen3_8_is_told_from_qwen3_8b(convert):
    assert "data.template" in convert(f"{SFT} --model Qwen/Qwen3.8-27B").notes("Unsupported")
    assert not convert(f"{SFT} --model Qwen/Qwen3-8B").notes("Unsupported")
