"""The `predict` command: applies a stored run to new scans."""
