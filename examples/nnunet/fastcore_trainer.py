"""An nnU-Net trainer with fastcore's layers and loss. docs/nnunet.md says how to use it."""

import torch
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer

from fastcore.losses import DiceCELoss
from fastcore.nn import accelerate


class NegativeDicePlusCE(torch.nn.Module):
    """nnU-Net's `DC_and_CE_loss`. Its Dice term is minus the score, where MONAI's is one minus the score."""

    def __init__(self, batch_dice):
        super().__init__()
        self.dice_ce = DiceCELoss(include_background=False, to_onehot_y=True, softmax=True, batch=batch_dice)

    def forward(self, logits, label):
        return self.dice_ce(logits, label) - 1


class nnUNetTrainerFastcore(nnUNetTrainer):
    @staticmethod
    def build_network_architecture(
        plans_manager, configuration_manager, num_input_channels, num_output_channels, enable_deep_supervision=True
    ):
        network = nnUNetTrainer.build_network_architecture(
            plans_manager, configuration_manager, num_input_channels, num_output_channels, enable_deep_supervision
        )
        return accelerate(network)

    def _build_loss(self):
        stock, batch_dice = super()._build_loss(), self.configuration_manager.batch_dice
        if self.label_manager.has_regions or self.label_manager.has_ignore_label or (self.is_ddp and batch_dice):
            return stock
        if not self.enable_deep_supervision:
            return NegativeDicePlusCE(batch_dice)
        stock.loss = NegativeDicePlusCE(batch_dice)  # the wrapper keeps its weight for each resolution
        return stock
