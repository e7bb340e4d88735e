# Full tuning of Qwen3-VL-8B's language model and aligner. Hardware: one node of eight 80 GB GPUs.
# Not run at this size; `qvltrain plan` predicts 61 GiB on each.
task: sft
output_dir: runs/sft-8b-full
model:
  path: Qwen/Qwen3-VL-8B-Instruct
  freeze: [vision]
data:
  train: [train.jsonl]
  max_length: 8192
  image_max_tokens: 2048
batch: {tokens: 262144, micro_tokens: 8192}
optim: {lr: 1.0e-5, warmup_ratio: 0.05}
parallel: {strategy: fsdp}
trainer: {max_epochs: 1, devices: 8, logger: [tensorboard]}
