"""Whether torch is recording or transforming the calls that are made now."""

import torch


def is_plain_eager(tensor: torch.Tensor) -> bool:
    """Whether a kernel may read the tensor's memory unseen: no compiler, tracer or transform needs to follow."""
    return not (
        torch.compiler.is_compiling()
        or type(tensor) not in (torch.Tensor, torch.nn.Parameter)
        or torch._C._len_torch_dispatch_stack()
        or torch._C._is_tracing()
        or torch._C._are_functorch_transforms_active()
        or torch.autograd.forward_ad._current_level >= 0
        or torch._C._functorch.is_legacy_batchedtensor(tensor)
    )
