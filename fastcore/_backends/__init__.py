"""Module paths that stored pickles name. They must stay importable."""
