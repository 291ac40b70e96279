"""Spares Triton's interpreter two kinds of work that change no result."""

import dataclasses

from triton.runtime import interpreter


def speed_up():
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
