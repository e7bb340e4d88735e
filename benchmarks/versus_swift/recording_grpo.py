"""ms-swift's GRPO trainer, which also writes down what it sampled. Runs in ms-swift's environment."""

import json
from pathlib import Path
from typing import Any

from accelerate.utils import gather_object
from swift.rlhf_trainers import GRPOTrainer


class RecordingGRPOTrainer(GRPOTrainer):
    def _rollout_samples(self, inputs: Any) -> list[Any]:
        samples = super()._rollout_samples(inputs)
        rollout = gather_object([(sample.response_token_ids, sample.finish_reason != "length") for sample in samples])
        if self.model.training and self.accelerator.is_main_process:
            with open(Path(self.args.output_dir).parent / "completions.jsonl", "a") as file:
                file.write(json.dumps(rollout) + "\n")
        return samples
