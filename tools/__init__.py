"""The programs behind the Makefile's checks. They are not installed."""
