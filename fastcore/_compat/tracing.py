"""Whether torch is recording or transforming the calls that are made now.

A compiled kernel reads and writes raw memory, which no tracer or transform can follow. Ops ask here before they run
one. torch has no public test for most of these states.
"""

import torch

in_func_transform = torch._C._are_functorch_transforms_active  # inside torch.func.vmap, grad, jvp and the like
is_batched_gradient = torch._C._functorch.is_legacy_batchedtensor  # from torch.autograd.grad(is_grads_batched=True)


def is_recording() -> bool:
    """Whether torch.compile, torch.jit.trace or a dispatch mode, such as make_fx's, must see each op."""
    return torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack() > 0 or torch._C._is_tracing()


def is_transforming() -> bool:
    """Whether a torch.func transform or forward-mode autograd is active."""
    return in_func_transform() or torch.autograd.forward_ad._current_level >= 0


def is_plain_eager(tensor: torch.Tensor) -> bool:
    """Whether a kernel may read the tensor's memory: it is no subclass, and nothing records or transforms its ops."""
    return not (
        is_recording()
        or type(tensor) not in (torch.Tensor, torch.nn.Parameter)
        or is_transforming()
        or is_batched_gradient(tensor)
    )
