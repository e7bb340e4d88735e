# LoRA on Qwen3-VL-8B's language model. Hardware: one 80 GB GPU, of which it uses 48 GiB.
task: sft
output_dir: runs/sft-8b-lora
model:
  path: Qwen/Qwen3-VL-8B-Instruct
  lora: {rank: 16, alpha: 32, dropout: 0.0}
data:
  train: [train.jsonl]
  max_length: 8192
  image_max_tokens: 2048
batch: {tokens: 16384, micro_tokens: 8192}
optim: {lr: 1.0e-4, warmup_ratio: 0.05}
trainer: {max_epochs: 1, logger: [tensorboard]}
