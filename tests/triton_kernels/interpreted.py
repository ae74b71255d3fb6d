"""What runs in the interpreter's process. Triton reads its switch when it is first imported."""

import os
from contextlib import closing, suppress
from dataclasses import replace
from operator import index
from unittest import mock

import numpy as np
import torch

import hotshoe_triton
from hotshoe.config import EngineConfig
from hotshoe.engine import Engine
from hotshoe.spec import DenseWeight, Expert, Experts, Rows, Target
from hotshoe.testing import Subject, conformance_cases
from hotshoe_triton.interpreter import Interpreter
from tests.engine.harness import run

ARCHITECTURE = Interpreter.architecture


def start():
    os.environ["TRITON_INTERPRET"] = "1"
    torch.set_num_threads(1)
    from triton.runtime import interpreter

    _hurry(interpreter)
    _teach_bfloat16(interpreter)


def _hurry(interpreter):
    """Skip what the interpreter repeats at every call and every operation. No result changes."""
    import triton.language as tl

    from hotshoe_triton.kernels.numerics import tanh

    for function in (tl.sum, tanh):
        interpreter._patch_lang(function.fn)
    interpreter._patch_lang = lambda function: interpreter._LangPatchScope()
    # The assertions that these checks feed are off.
    options = interpreter.InterpreterOptions(sanitize_overflow=False)
    interpreter.interpreter_builder.options = options

    make_type, make_tensor, made = tl.block_type.__init__, tl.tensor.__init__, {}

    def block_type(self, element, shape):
        if (key := (element.name, *map(index, shape))) not in made:
            make_type(self, element, shape)
            made[key] = vars(self)
        vars(self).update(made[key])

    def tensor(self, handle, type):
        if type.name not in made:
            make_tensor(self, None, type)
            made[type.name] = dict(vars(self))
        vars(self).update(made[type.name], handle=handle)

    tl.block_type.__init__, tl.tensor.__init__ = block_type, tensor


def _teach_bfloat16(interpreter):
    """The interpreter keeps a bfloat16 in a uint16, and would compute on that."""
    import triton.language as tl

    builder, handle = interpreter.InterpreterBuilder, interpreter.TensorHandle

    def widen(value):
        if getattr(value, "dtype", None) != tl.bfloat16:
            return value
        return handle((value.data.astype(np.uint32) << 16).view(np.float32), tl.float32)

    def narrow(value):
        rounded = torch.from_numpy(value.data.astype(np.float32)).bfloat16()
        return handle(rounded.view(torch.uint16).numpy(), tl.bfloat16)

    binary_op, cast_impl, create_dot = builder.binary_op, builder.cast_impl, builder.create_dot

    def binary(self, left, right, op):
        result = binary_op(self, widen(left), widen(right), op)
        return narrow(result) if left.dtype == tl.bfloat16 and result.data.dtype != bool else result

    def cast(self, value, to):
        return narrow(value) if to.scalar == tl.bfloat16 else cast_impl(self, widen(value), to)

    builder.binary_op, builder.cast_impl = binary, cast
    builder.create_dot = lambda self, *operands: create_dot(self, *map(widen, operands))


def _configure(dtype, changes):
    Interpreter.architecture = replace(ARCHITECTURE, has_bfloat16=dtype == "bfloat16", **changes)


def check_case(name, dtype, quick=True, **architecture):
    _configure(dtype, architecture)
    (case,) = (case for case in conformance_cases() if str(case) == name)
    with Subject("triton", getattr(torch, dtype), device="interpreter", quick=quick) as subject:
        return case.run(subject)


def check_case_with(constant, value, *case):
    with mock.patch(constant, value):
        return check_case(*case)


def experts_around_an_interruption():
    """The results of the same call, before and after one that is stopped between its launches."""
    _configure("float16", {})
    torch.manual_seed(0)
    stack = tuple(Expert(*map(DenseWeight, torch.randn(3, 16, 16).half())) for _ in range(2))
    need, target = Experts(stack, 1, "silu", renormalize=True), Target(Interpreter(), torch.half)
    (offer,) = hotshoe_triton.hotshoe_kernels(need, target)
    kernel, count = offer.build(), torch.tensor([16], dtype=torch.int32)
    # With room for the pairs that a fault would misplace.
    before, after, x = torch.randn(3, 32, 16).half()
    # Counted twice, the first expert's rows would take both of the launch's tiles.
    scores = torch.eye(2).half()[[0] * 15 + [1]]
    inputs = x, scores, Rows(count.numpy(), count)
    kernel(before, *inputs)
    stop = mock.patch("hotshoe_triton.ops.linear.Product.launch", side_effect=KeyboardInterrupt)
    with stop, suppress(KeyboardInterrupt):
        kernel(after, *inputs)
    kernel(after, *inputs)
    return before[:16].tolist(), after[:16].tolist()


def generate(requests, asynchronous=False, **options):
    """The outputs, and who supplied each need."""
    _configure(options["dtype"], {})
    Interpreter.asynchronous = asynchronous
    with closing(Engine(EngineConfig(device="interpreter", **options))) as engine:
        outputs = run(engine, requests, steps_between=1)
        return outputs, {(choice.need, choice.plugin) for choice in engine.host.choices}
