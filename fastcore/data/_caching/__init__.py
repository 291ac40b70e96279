"""The disk cache's parts: the file format of an entry, and the checks that tell when one is stale."""
