"""Whether the driver, the GPU and PyTorch can work together."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch

from hotshoe.spec import Device
from hotshoe_triton.accelerator.platform import UnusableError
from hotshoe_xpu.device import XpuGpu
from hotshoe_xpu.driver import list_gpus


def probe(library: str) -> Callable[[], Device]:
    # PyTorch goes first. Its runtime asks for the part of the driver that reports free memory,
    # which only the first to initialize Level Zero can do.
    if is_available := torch.xpu.is_available():
        torch.xpu.init()
    gpus = sorted(list_gpus(library), key=lambda gpu: gpu.integrated)
    if not torch.version.xpu:
        raise UnusableError(
            f"PyTorch {torch.__version__} is built without XPU support, so it cannot use the "
            f"{gpus[0].name}: run `uv pip install --torch-backend xpu --reinstall-package torch "
            "torch`"
        )
    if not is_available:
        raise UnusableError(
            f"Level Zero sees the {gpus[0].name}, but PyTorch does not: update Intel's compute "
            "runtime, unset ONEAPI_DEVICE_SELECTOR, and use a shell without oneAPI's setvars.sh"
        )
    index = torch.xpu.current_device()
    properties = torch.xpu.get_device_properties(index)
    # PyTorch numbers the GPUs in its own way, and prefers discrete ones.
    found = next((gpu for gpu in gpus if gpu.name == properties.name), gpus[0])
    hardware = replace(found, driver=f"Level Zero driver {properties.driver_version}")
    return partial(XpuGpu, hardware, torch.xpu, torch.device("xpu", index))
