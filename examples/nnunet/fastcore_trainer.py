"""An nnU-Net trainer that installs fastcore's patch, in place of `python -m fastcore run`."""

from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer

from fastcore import patch


class nnUNetTrainerFastcore(nnUNetTrainer):
    @staticmethod
    def build_network_architecture(
        plans_manager, configuration_manager, num_input_channels, num_output_channels, enable_deep_supervision=True
    ):
        """Training and prediction both begin here."""
        try:
            patch.report()
        except RuntimeError:  # it is not installed. If it is, its options stay
            patch.install()
        return nnUNetTrainer.build_network_architecture(
            plans_manager, configuration_manager, num_input_channels, num_output_channels, enable_deep_supervision
        )
