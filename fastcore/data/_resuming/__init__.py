"""What a loader records in order to resume exactly: random states and the order of an epoch."""
