"""The targets in torch."""

WAITS_FOR = ("torch",)
