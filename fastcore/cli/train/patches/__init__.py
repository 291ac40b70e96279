"""From a task's cases to batches of augmented patches."""
