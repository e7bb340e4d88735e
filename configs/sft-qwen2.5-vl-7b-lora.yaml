# LoRA on Qwen2.5-VL-7B's language model. Hardware: one 80 GB GPU, of which it uses 42 GiB.
task: sft
output_dir: runs/sft-qwen2.5-vl-7b-lora
model:
  path: Qwen/Qwen2.5-VL-7B-Instruct
  lora: {rank: 16, alpha: 32, dropout: 0.0}
data:
  train: [train.jsonl]
  max_length: 8192
  image_max_tokens: 1280  # of 28×28 pixels. Boxes are in pixels of the resized picture, so serve with the same limit.
batch: {tokens: 16384, micro_tokens: 8192}
optim: {lr: 1.0e-4, warmup_ratio: 0.05}
trainer: {max_epochs: 1, logger: [tensorboard]}
