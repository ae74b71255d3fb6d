"""The conformance suite in Triton's interpreter."""

import pytest

from hotshoe.testing import conformance_cases
from tests.triton_kernels.extent import EVERYTHING
from tests.triton_kernels.interpreted import (
    check_case,
    check_case_with,
    experts_around_an_interruption,
)

REFUSED = ("triton refuses: fuses ", "triton refuses: takes only experts that have the same ")

# The second has thousands of programs, which take minutes, and no code of its own.
# The third is the reference's.
LEFT_OUT = ("device/", "embedding/project-150000", "own_tokens/")

# Every kernel and every weight arithmetic. Each type has code of its own for narrow integers.
SELECTION = {
    "float16": (
        *("linear/50x4099", "linear/stored-as-mixed-types", "projection/norm-linear-bias-*-add"),
        *("linear/quantized-*-saturated", "projection/quantized-mixed-*-norm-bias-add"),
        *("rms_norm/width-4099", "add/width-15", "gather/width-15", "gate/*-13", "rotary/20-of-80"),
        *("layer_norm/width-121", "head_norm/5-of-20", "scale/width-13*", "activate/gelu-13"),
        *("embedding/*-259x121", "embedding/quantized-int3-zeros-ordered-*", "copy_blocks/*1x6"),
        *("attention/window-16", "attention/quantized-fp8-near-the-grid"),
        *("attention/bidirectional-gqa2-20", "pool/*"),
        *("experts/2-of-5-add", "experts/quantized-own-orders", "experts/*-mixed-matrices"),
        *("sample/*-7", "sample/ties-4099", "carry/*", "logprobs/*-4099"),
        "lora/*-rank-20",
    ),
    "float32": ("projection/quantized-int4-norm-silu", "attention/soft-cap-alibi-window"),
    "bfloat16": ("projection/quantized-int[346]-*-bias-add", "attention/quantized-int8-off-*"),
}


def chosen(dtype):
    # The interpreter has no bfloat16 of its own, so that type gets only the selection.
    everything = EVERYTHING and dtype != "bfloat16"
    cases = conformance_cases() if everything else conformance_cases(*SELECTION[dtype])
    return [(dtype, str(case)) for case in cases if not str(case).startswith(LEFT_OUT)]


@pytest.mark.parametrize(("dtype", "case"), [each for dtype in SELECTION for each in chosen(dtype)])
def test_case(dtype, case, interpret):
    result = interpret(check_case, case, dtype)
    assert result.status == "passed" or result.detail.startswith(REFUSED), result.detail


@pytest.mark.parametrize(
    "case", ["linear/quantized-float8", "attention/quantized-fp8-off-the-grid"]
)
def test_with_the_hardwares_float8(case, interpret):
    result = interpret(check_case, case, "float16", has_float8=True)
    assert result.status == "passed", result.detail


@pytest.mark.parametrize("capability", [75, 80])
@pytest.mark.parametrize(
    "case", ["projection/norm-linear-bias-silu-add", "projection/quantized-int4-norm-silu"]
)
def test_with_other_tiles(case, capability, interpret):
    result = interpret(check_case, case, "float16", capability=capability)
    assert result.status == "passed", result.detail


def test_experts_forget_an_interrupted_step(interpret):
    before, after = interpret(experts_around_an_interruption)
    assert after == before


def test_with_every_tile_split(interpret):
    result = interpret(check_case, "linear/50x4099", "float16", quick=False, num_multiprocessors=16)
    assert result.status == "passed", result.detail


@pytest.mark.parametrize(
    ("constant", "value", "case"),
    [
        ("kernels.attention._SEQUENCES_AT_ONCE", 1, "attention/alibi-long-decode"),
        ("ops.sampling._MOST_ROWS", 7, "sample/edits-259"),
    ],
)
def test_a_batch_that_takes_several_rounds(constant, value, case, interpret):
    result = interpret(check_case_with, f"hotshoe_triton.{constant}", value, case, "float16")
    assert result.status == "passed", result.detail
