# LoRA on Qwen3-VL-8B. Hardware: one 24 GB GPU.
# docs/performance.md has its time and memory, under "Small cards".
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
