"""Runs a network at two levels, for the patch and for `fastcore.nn.accelerate` alike.

Ops are replaced in torch's dispatcher, whatever code calls them. Layers are fused only where the data flow is known.
"""
