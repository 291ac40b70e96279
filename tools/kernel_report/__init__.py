"""Compiles every GPU kernel without a GPU, and reports its registers, spills and load width."""
