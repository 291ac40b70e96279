"""Runs the random tail of a user's Compose as a plan per sample, and gathers each batch straight from the cache."""
