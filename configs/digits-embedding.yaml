# A tiny Qwen3-VL learns to find the word for a handwritten digit, with MRL.
# Hardware: 2 CPU cores, 1 GiB, under a minute. No download.
task: embedding
output_dir: runs/digits-embedding
demo_dir: runs/digits # the untrained model, the pictures and the JSONL files are written here first
model:
  path: runs/digits/model
  freeze: []
data:
  train: [runs/digits/pairs-train.jsonl]
  val: [runs/digits/pairs-val.jsonl]
  system: "" # no instruction, which would be most of each row
batch: {rows: 32}
optim: {lr: 1.0e-3, warmup_ratio: 0.05}
trainer: {max_epochs: 5, accelerator: cpu}
checkpoint: {monitor: val/recall@1/dim4}
embedding:
  mrl_dims: {64: 1.0, 4: 1.0} # with a weight of 0, a width is measured but not trained
  recall_at: [1]
