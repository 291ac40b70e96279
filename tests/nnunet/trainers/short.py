"""nnU-Net's trainer, seeded and cut short. It knows nothing of fastcore."""

import numpy as np
import torch
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer


class ShortTrainer(nnUNetTrainer):
    def initialize(self):
        np.random.seed(0)
        torch.manual_seed(0)
        self.num_epochs, self.num_iterations_per_epoch, self.num_val_iterations_per_epoch = 1, 6, 1
        super().initialize()

    def perform_actual_validation(self, save_probabilities=False):
        """It is a prediction, with two more pools of processes."""
