"""Patches to Triton's interpreter, for the tests. They use private names, and fail at start-up if one is missing."""

import dataclasses
import functools

import torch
import triton.language as tl
from torch.utils._python_dispatch import _disable_current_modes
from triton.runtime import interpreter


def install():
    round_to_bf16()
    patch_language_once_per_launch()
    # The interpreter checks every integer operation for overflow, but uses the result only in debug mode.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)


def round_to_bf16():
    """Round fp32 to the nearest bf16, as a GPU does. The interpreter truncates, which can be off by a whole ulp."""
    cast = interpreter.InterpreterBuilder.cast_impl

    def round_and_cast(self, source, target_type):
        if source.dtype.scalar == tl.float32 and target_type.scalar == tl.bfloat16:
            source = interpreter.TensorHandle(torch.tensor(source.data).bfloat16().float().numpy(), source.dtype)
        return cast(self, source, target_type)

    interpreter.InterpreterBuilder.cast_impl = round_and_cast


def patch_language_once_per_launch():
    """Patch `triton.language` once per launch. Doing so at each device function call is nearly half the run time."""
    patch, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    @functools.cache
    def get_language_modules(function):
        return frozenset(value for value in function.__globals__.values() if value is tl or value is tl.core)

    def patch_once(function):
        if get_language_modules(function) not in patched:
            patched.add(get_language_modules(function))
            return patch(function)

    def reset_and_launch(self, *arguments, **options):
        patched.clear()  # the previous launch restored `triton.language`
        with _disable_current_modes():  # a GPU launch does not copy its arguments, so hide the interpreter's copies
            return launch(self, *arguments, **options)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, reset_and_launch
