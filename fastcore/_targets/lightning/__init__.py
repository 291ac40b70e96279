"""The targets in Lightning, which has two distributions."""

WAITS_FOR = tuple(f"{root}.strategies.launchers.subprocess_script" for root in ("lightning.fabric", "lightning_fabric"))
