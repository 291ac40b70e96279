"""Spares Triton's interpreter work that changes no result."""

import dataclasses

from triton.language import core, semantic
from triton.runtime import interpreter


def speed_up():
    reuse_types()

    # The interpreter tests each 32-bit sum and product for overflow, and then drops the answer unless it is debugging.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)

    # It also swaps its own functions into `triton.language` at each call of a device function. Once for each module
    # of kernels is enough, until the end of the launch swaps them out again.
    patch_language, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def patch_language_once(function):
        if function.__module__ not in patched:
            patched.add(function.__module__)
            return patch_language(function)

    def launch_afresh(*args, **kwargs):
        patched.clear()
        return launch(*args, **kwargs)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_language_once, launch_afresh


def reuse_types():
    """Each operation builds and validates its types and shapes anew, which takes longer than its arithmetic."""
    new_block, new_tensor, numpy_dtype = core.block_type.__init__, core.tensor.__init__, interpreter._get_np_dtype
    broadcast = semantic.TritonSemantic.broadcast_impl_value
    blocks, tensors, dtypes = {}, {}, {}

    def block_once(self, element_ty, shape):
        key = (element_ty.name, *(getattr(size, "value", size) for size in shape))
        if key not in blocks:
            new_block(self, element_ty, shape)
            blocks[key] = dict(vars(self))
        vars(self).update(blocks[key])

    def tensor_once(self, handle, type):
        if type.name not in tensors:
            new_tensor(self, None, type)
            tensors[type.name] = dict(vars(self))
        vars(self).update(tensors[type.name], handle=handle)

    def numpy_dtype_once(type):
        if type.name not in dtypes:
            dtypes[type.name] = numpy_dtype(type)
        return dtypes[type.name]

    def broadcast_if_unlike(self, left, right):
        return (left, right) if left.type.name == right.type.name else broadcast(self, left, right)

    core.block_type.__init__, core.tensor.__init__ = block_once, tensor_once
    interpreter._get_np_dtype, semantic.TritonSemantic.broadcast_impl_value = numpy_dtype_once, broadcast_if_unlike
