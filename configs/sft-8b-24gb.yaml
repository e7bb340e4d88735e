# LoRA on Qwen3-VL-8B. Hardware: one 24 GB GPU.
# On an H100 held to that size, a step takes 1.8 s and peaks at 21.3 GiB (docs/performance.md, "Small cards").
task: sft
output_dir: runs/sft-8b-24gb
model:
  path: Qwen/Qwen3-VL-8B-Instruct
  lora: {rank: 8, alpha: 32}
data:
  train: [train.jsonl]
  max_length: 8192
  image_max_tokens: 2048
batch: {rows: 16}
optim: {lr: 1.0e-4, warmup_ratio: 0.05}
trainer: {max_epochs: 1, logger: [tensorboard]}
