"""The targets in MONAI, and those in torch that only serve MONAI."""

WAITS_FOR = ("monai",)
