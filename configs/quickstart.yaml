# A tiny Qwen3-VL learns to read handwritten digits. Hardware: 2 CPU cores, 1 GiB, about a minute. No download.
task: sft
output_dir: runs/quickstart
demo_dir: runs/digits # the untrained model, the pictures and the JSONL files are written here first
model:
  path: runs/digits/model
  freeze: []
data:
  train: [runs/digits/sft-train.jsonl]
  val: [runs/digits/sft-val.jsonl]
batch: {rows: 32}
optim: {lr: 1.5e-3, warmup_ratio: 0.05}
trainer: {max_epochs: 8, accelerator: cpu, val_check_interval: 94}
validation: {generate: true, max_new_tokens: 4}
