"""Replaces each of torch's CUDA kernels with its CPU kernel, which runs on the same memory.

What the CUDA kernel would do besides is kept: it refuses tensors on other devices, waits where the host needs a
result, and draws from its device's generator. Allocation, `item()` and copies between devices are torch's own.
"""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from tools.cuda_standin import launches, traffic

# These launch no kernel.
UNCHANGED = {"empty", "empty_strided", "resize_", "set_", "is_set_to", "is_pinned", "record_stream"}
UNCHANGED |= {"_local_scalar_dense", "_efficientzerotensor", "_pin_memory", "_fused_sdp_choice"}
# These have one kernel for all devices, which would go on to cuDNN or cuBLAS.
ALSO_REPLACED = ["aten::convolution"]
# The host waits for these, to learn the result or its size.
WAITING = {"nonzero", "masked_select", "equal", "bincount", "repeat_interleave"}
WAITING |= {"_unique", "_unique2", "unique_dim", "unique_consecutive", "unique_dim_consecutive"}
OVERWRITING = {"fill_", "zero_", "normal_", "uniform_"}  # which do not read their first argument
INDEXING = {"index", "_index_put_impl_"}
CPU = torch.device("cpu")

_overrides = torch.library.Library("aten", "IMPL")


def on_host(tensor: Tensor) -> Tensor:
    """A CPU tensor at the same address. It does not keep the memory allocated."""
    if not tensor.is_cuda:
        return tensor
    memory = tensor.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(memory.data_ptr(), CPU, memory.nbytes())
    alias = torch.empty(0, dtype=tensor.dtype, device=CPU)
    alias.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
    torch._C._set_neg(alias, tensor.is_neg())
    torch._C._set_conj(alias, tensor.is_conj())
    return alias


def tensors_in(tree: object) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


@contextlib.contextmanager
def plain_tensors() -> Iterator[None]:
    with torch._C.DisableTorchFunction(), torch.no_grad():
        yield


@contextlib.contextmanager
def drawing_from(generator: torch.Generator | None, device: torch.device) -> Iterator[None]:
    """Make the CPU's generator follow from a CUDA generator's state, and advance only that."""
    generator = generator or torch.cuda.default_generators[device.index]
    offset = generator.get_offset()
    generator.set_offset(offset + 4)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(hash((generator.initial_seed(), offset)))
        yield


def prepare_indices(source: Tensor, indices: list[Tensor | None]) -> list[Tensor | None]:
    """CUDA's indexing uploads the host's indices, and waits to count a mask."""
    if any(index is not None and index.is_cuda and index.dtype in (torch.bool, torch.uint8) for index in indices):
        torch.cuda.current_stream(source.device).synchronize()
    return [index.to(source.device) if index is not None and index.is_cpu else index for index in indices]


def is_masked_fill(indices: list[Tensor | None], values: Tensor, accumulate: bool = False, *_: object) -> bool:
    """`tensor[mask] = number`, which needs no count."""
    masks = [index.dtype == torch.bool for index in indices if index is not None]
    return masks == [True] and values.is_cpu and values.numel() == 1 and not accumulate


def run_on_host(op: Any, name: str, *args: Any, **kwargs: Any) -> Any:
    with plain_tensors():
        if name in INDEXING and args[0].is_cuda and not (name != "index" and is_masked_fill(*args[1:])):
            args = (args[0], prepare_indices(args[0], args[1]), *args[2:])
        tensors = tensors_in((args, kwargs))
        devices = {tensor.device for tensor in tensors if tensor.is_cuda or tensor.dim()} or {kwargs["device"]}
        if len(devices) > 1:
            if name.startswith("_foreach"):  # CUDA's kernel falls back on the same loop over the tensors
                return op.redispatch(torch.DispatchKeySet(torch.DispatchKey.CPU), *args, **kwargs)
            found = " and ".join(sorted(map(str, devices)))
            raise RuntimeError(f"Expected all tensors to be on the same device, but {op} found {found}")
        with torch.cuda.device(*devices):
            stream = torch.cuda.current_stream()
            launches.count(stream.cuda_stream)
            if name in WAITING and not (name == "repeat_interleave" and kwargs.get("output_size") is not None):
                stream.synchronize()
            results = _launch(op, args, kwargs, stream)
            _count_traffic(op._schema, name, args, kwargs, results)
            return results


def _count_traffic(schema: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any], results: Any) -> None:
    named = dict(zip((argument.name for argument in schema.arguments), args, strict=False)) | kwargs
    read = [named.get(each.name) for each in schema.arguments[name in OVERWRITING :] if not each.is_out]
    changed = [named[each.name] for each in schema.arguments if each.alias_info and each.alias_info.is_write]
    traffic.add_tensors(tensors_in([read, changed or results]))


def _launch(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], stream: torch.cuda.Stream) -> Any:
    schema, device = op._schema, stream.device
    named = dict(zip((argument.name for argument in schema.arguments), args, strict=False)) | kwargs
    written = [named[each.name] for each in schema.arguments if each.alias_info and each.alias_info.is_write]
    generator, is_random = named.get("generator"), torch.Tag.nondeterministic_seeded in op.tags
    if generator is not None and generator.device.type != "cuda":
        raise RuntimeError(f"Expected a 'cuda' device type for generator but found '{generator.device.type}'")

    def convert(value: object) -> object:
        if isinstance(value, Tensor):
            return aliases[id(value)]
        return CPU if isinstance(value, torch.device) else None if isinstance(value, torch.Generator) else value

    aliases = {id(tensor): on_host(tensor) for tensor in tensors_in(named)}
    outs = tensors_in([kwargs[each.name] for each in schema.arguments if each.is_out])
    # An `out` is resized by the kernel, and an alias cannot grow.
    aliases |= {id(out): torch.empty(0, dtype=out.dtype, device=CPU) for out in outs if not out.numel()}
    host_args, host_kwargs = tree_map(convert, (args, kwargs))
    op, host_args = _with_numbers(op, host_args)

    def compute() -> Any:
        with drawing_from(generator, device) if is_random else contextlib.nullcontext():
            return op(*host_args, **host_kwargs)

    captured = launches.capturing(stream.cuda_stream)
    if all(each.alias_info for each in schema.returns) and all(out.numel() for out in outs):
        launches.enqueue(stream.cuda_stream, compute)
        return None if not schema.returns else written[0] if len(schema.returns) == 1 else tuple(written)

    # A capture changes no memory, but the results' shapes are needed now.
    if captured:
        copies = tree_map_only(Tensor, torch.clone, (host_args, host_kwargs))
        results = op(*copies[0], **copies[1])
    else:
        results = compute()
    if outs:
        placed = [out.resize_(result.shape) for out, result in zip(outs, tensors_in(results), strict=True)]
        returned = placed[0] if len(placed) == 1 else tuple(placed)
    else:
        returned = tree_map_only(Tensor, lambda result: torch.empty_like(result, device=device), results)
    targets = [on_host(tensor) for tensor in tensors_in(returned)]

    def store() -> None:
        for target, result in zip(targets, tensors_in(compute() if captured else results), strict=True):
            target.copy_(result)

    launches.enqueue(stream.cuda_stream, store)
    return returned


def _with_numbers(op: Any, args: tuple[Any, ...]) -> tuple[Any, tuple[Any, ...]]:
    """In `tensor * 2` the 2 reaches Python as a number, though the overload takes a tensor."""
    pairs = zip(op._schema.arguments, args, strict=False)
    if not any(
        isinstance(each.type, torch.TensorType) and isinstance(arg, int | float | complex) for each, arg in pairs
    ):
        return op, args
    if not isinstance(args[0], Tensor):
        args = (torch.tensor(args[0], dtype=torch.result_type(*args[:2]), device=CPU), *args[1:])
    return op.overloadpacket, args


def copy(real: Any, keys: Any, target: Tensor, source: Any, non_blocking: bool = False) -> Tensor:
    with plain_tensors():
        source = source if isinstance(source, Tensor) else torch.tensor(source, dtype=target.dtype, device=CPU)
        stream = torch.cuda.current_stream(target.device if target.is_cuda else source.device).cuda_stream
        traffic.add_tensors([target, source])
        if crosses := target.device != source.device:
            real.call_boxed(keys, target, source, non_blocking)
        else:
            with torch.cuda.device(target.device):
                launches.count(stream)
        if not crosses or launches.capturing(stream):
            launches.enqueue(stream, functools.partial(on_host(target).copy_, on_host(source).detach()))
    return target


def install(_: object) -> None:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that a kernel is being overridden
        real_copy = torch.library.get_kernel("aten::copy_", "CUDA")
        _overrides.impl("copy_", functools.partial(copy, real_copy), "CUDA", with_keyset=True)
        for qualified in [*torch._C._dispatch_get_registrations_for_dispatch_key("CUDA"), *ALSO_REPLACED]:
            namespace, _, full_name = qualified.partition("::")
            name, _, overload = full_name.partition(".")
            if namespace == "aten" and name not in (*UNCHANGED, "copy_"):
                op = getattr(getattr(torch.ops.aten, name), overload or "default")
                if not op.is_view:
                    _overrides.impl(full_name, functools.partial(run_on_host, op, name), "CUDA")
    # These libraries' ops have no CPU kernel.
    torch.backends.cudnn.enabled = False
    torch.backends.cuda.enable_cudnn_sdp(False)
    torch.backends.cuda.enable_flash_sdp(False)
    torch.backends.cuda.enable_mem_efficient_sdp(False)
    launches.replay_graphs(torch)
