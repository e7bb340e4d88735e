"""Train with a loss of your own, on a plain Lightning Trainer.

python examples/custom_loss.py configs/quickstart.yaml output_dir=runs/custom
"""

import sys

import lightning as L
from torch import Tensor

import qvltrain


class DynamicFineTuning(qvltrain.SFTModule):
    """Weights each token by the probability that the model gives it, like ms-swift's `enable_dft_loss`."""

    def token_loss(self, cross_entropy: Tensor, targets: object) -> Tensor:
        return cross_entropy * (-cross_entropy).exp().detach()


if __name__ == "__main__":
    config = qvltrain.load_config(sys.argv[1], sys.argv[2:])
    trainer = L.Trainer(max_epochs=1, strategy=qvltrain.SequenceParallelStrategy(), logger=False)
    trainer.fit(DynamicFineTuning(config), qvltrain.DataModule(config))
