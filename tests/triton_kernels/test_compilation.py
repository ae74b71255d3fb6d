"""Every launch that the ops make, compiled for real GPUs. That needs no GPU."""

import re

import pytest
import torch

pytest.importorskip("triton")

from hotshoe_triton.gpu import Architecture
from tests.triton_kernels.extent import EVERYTHING
from tests.triton_kernels.recording import ARCHITECTURES, MOST_ROWS, WORKLOADS, Recorder

EVERY_TILE = (1, 17, 64, 65, 512, MOST_ROWS)
MOST_SPILLED_BYTES = 256

# Every kernel, and both kinds of tile on every architecture.
SELECTION = {
    80: ("attention-128-fp8", "codebook", "dense-gated", "pooling", "attention-64-bidirectional"),
    86: ("attention-128", "int4-two-level", "dense-add", "lora", "experts-dense"),
    89: ("attention-80-window", "float8", "dense-qkv"),
    90: ("attention-128", "int4-zeros-ordered", "dense-gated", "small-ops", "sampling", "lookups"),
}


def launches(architecture, workload, counts, dtype=torch.bfloat16):
    gpu = Recorder(architecture, dtype)
    WORKLOADS[workload](gpu, counts)
    assert gpu.launches
    return list(gpu.launches.values())


@pytest.mark.parametrize(
    ("capability", "workload"),
    [(each, name) for each in SELECTION for name in (WORKLOADS if EVERYTHING else SELECTION[each])],
)
def test_compiles_to_fast_code_that_fits(capability, workload):
    architecture = ARCHITECTURES[capability]
    for launch in launches(architecture, workload, EVERY_TILE if EVERYTHING else (1, MOST_ROWS)):
        assert launch.compiled.metadata.shared <= architecture.shared_bytes, str(launch)
        # The sums for heads of 256 take half of a thread's registers by themselves.
        allowance = 2 if launch.arguments.get("BLOCK_HEAD") == 256 else 1
        assert launch.resources()[1] <= allowance * MOST_SPILLED_BYTES, str(launch)
        if launch.kernel.__name__ in ("project", "attend"):
            ptx = launch.compiled.asm["ptx"]
            tall = launch.arguments.get("BLOCK_OUTPUTS", launch.arguments["BLOCK_ROWS"]) >= 64
            assert ("wgmma.mma_async" if capability == 90 and tall else "mma.sync") in ptx
            # A quantized cache aligns its heads to 4 bytes, and all else is aligned to 16.
            size = "0x4" if launch.arguments.get("QUANTIZATION") else "0x10"
            loads = launch.arguments.get("KIND") == "dense" or launch.options["num_stages"] > 1
            assert not loads or re.search(rf"cp\.async\.c[ag]\.shared\S* .*\], {size}\b", ptx), str(
                launch
            )


@pytest.mark.skipif(not EVERYTHING, reason="only in `make test-triton`")
@pytest.mark.parametrize("workload", ["dense-gated", "int4", "attention-256-cap-alibi"])
@pytest.mark.parametrize(
    ("architecture", "dtype"),
    [
        (ARCHITECTURES[86], torch.float16),
        (ARCHITECTURES[86], torch.float32),
        (Architecture("cuda", 75, 64 << 10, 40, False, False), torch.float16),
        (Architecture("cuda", 100, 227 << 10, 148, True, True), torch.bfloat16),
        (Architecture("cuda", 120, 99 << 10, 170, True, True), torch.bfloat16),
    ],
    ids=["float16", "float32", "portable", "sm_100", "sm_120"],
)
def test_other_types_and_tiles_fit(architecture, dtype, workload):
    for launch in launches(architecture, workload, (1, MOST_ROWS), dtype):
        assert launch.compiled.metadata.shared <= architecture.shared_bytes, str(launch)


@pytest.mark.parametrize(
    "workload", ["dense-gated", "int4", "attention-64", "sampling", "small-ops"]
)
def test_a_new_size_compiles_nothing_new(workload):
    sizes = (*EVERY_TILE, 2, 3, 15, 16, 32, 33, 100, 128, 255, 256, 1000, 1024)
    architecture = ARCHITECTURES[90]
    assert len(launches(architecture, workload, sizes)) == len(
        launches(architecture, workload, EVERY_TILE)
    )
