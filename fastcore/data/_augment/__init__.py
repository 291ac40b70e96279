"""Module paths that the first release's pickles name."""
