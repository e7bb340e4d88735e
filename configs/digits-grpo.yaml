# A tiny untrained Qwen3-VL learns from rewards alone to name handwritten digits.
# Hardware: 2 CPU cores, 1 GiB, about two minutes. No download.
task: grpo
output_dir: runs/digits-grpo
demo_dir: runs/digits # the untrained model, the pictures and the JSONL files are written here first
model:
  path: runs/digits/model
  freeze: []
data:
  train: [runs/digits/prompts-train.jsonl]
  val: [runs/digits/prompts-val.jsonl]
batch: {rows: 8}
optim: {lr: 3.0e-3}
trainer: {max_steps: 300, accelerator: cpu, val_check_interval: 150}
grpo:
  rewards: [accuracy] # compares the completion with the row's `solution`
  num_generations: 16
  max_completion_length: 1
  temperature: 1.0
  scale_rewards: none
  beta: 0.0 # an untrained model is no reference worth staying near
  rollout: {engine: builtin}
