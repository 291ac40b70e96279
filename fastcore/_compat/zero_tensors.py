"""Detects autograd's zero tensors, which have a shape and a dtype but no memory for a kernel to read."""

import torch

is_zero_tensor = torch.Tensor._is_zerotensor
