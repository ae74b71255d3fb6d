"""An NVIDIA GPU as a Hotshoe device."""

import math
import os
import shutil
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.backends.cuda import SDPAParams, can_use_flash_attention

from hotshoe.spec import ConfigError
from hotshoe_cuda.driver import Driver, DriverError
from hotshoe_cuda.memory import VirtualMemory
from hotshoe_cuda.pinned import pinned_zeros
from hotshoe_triton.accelerator.device import Accelerator, Hardware
from hotshoe_triton.accelerator.launchers import Maker
from hotshoe_triton.gpu import Launcher
from hotshoe_triton.launch import triton_launcher

LAUNCHER_VARIABLE = "HOTSHOE_CUDA_LAUNCHER"

_SMALL_PINNED_BYTES = 1 << 20


class CudaGpu(Accelerator):
    kind = "cuda"
    collective_backend = "nccl"

    def __init__(
        self, driver: Driver, hardware: Hardware, runtime: Any, where: torch.device
    ) -> None:
        self._driver = driver
        self._handle = driver.fetch("cuDeviceGet", where.index or 0)
        # PyTorch works in the primary context too.
        self._context = driver.fetch("cuDevicePrimaryCtxRetain", self._handle)
        super().__init__(hardware, runtime, where)
        self._cleanups.append(lambda: driver.call("cuDevicePrimaryCtxRelease", self._handle))
        self._virtual = None
        if driver.attribute("VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED", self._handle):
            self._virtual = VirtualMemory(driver, self._handle, runtime, where)
        # Otherwise cuBLAS may add up the parts of a long sum in 16 bits.
        torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
        torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False

    def describe(self) -> Mapping[str, str]:
        return {
            **super().describe(),
            "compute capability": f"{self.architecture.capability / 10:.1f}",
            "KV memory": "mapped as it is used" if self._virtual else "allocated at start",
        }

    def launchers(self) -> Mapping[str, Maker]:
        makers = {"driver": self._driver_launcher, "triton": self._triton_launcher}
        wanted = os.environ.get(LAUNCHER_VARIABLE)
        if wanted and wanted not in makers:
            raise ConfigError(f"{LAUNCHER_VARIABLE} is {wanted!r}: use {' or '.join(makers)}")
        return {name: make for name, make in makers.items() if not wanted or name == wanted}

    def begin_graph(self, pool: object) -> Any:
        graph = self.runtime.CUDAGraph()
        # By default, a capture fails if any other thread of the program uses CUDA.
        graph.capture_begin(pool=pool, capture_error_mode="thread_local")
        return graph

    def reserve(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        return (self._virtual.reserve if self._virtual else self.allocate)(shape, dtype)

    def commit(self, part: Tensor) -> None:
        if self._virtual and part.numel():
            steps = zip(part.shape, part.stride(), strict=True)
            span = 1 + sum((size - 1) * stride for size, stride in steps)
            self._virtual.commit(part, span * part.element_size())

    def allocate_host(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        num_bytes = math.prod(shape) * dtype.itemsize
        try:
            if num_bytes >= _SMALL_PINNED_BYTES:
                return pinned_zeros(self._driver, shape, dtype, self.synchronize)
        except DriverError as error:
            # Some systems pin only memory that the driver allocated, as PyTorch's is.
            if error.is_out_of_memory:
                raise ConfigError(
                    f"cannot pin {num_bytes >> 20} MiB of host memory: lower --swap-space"
                ) from None
        return super().allocate_host(shape, dtype)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        if not can_use_flash_attention(SDPAParams(query, key, value, None, 0.0, False, True)):
            return super().attend(query, key, value, scale)
        # This op aligns its mask with the last key. The public one may also pick cuDNN, which
        # makes a new plan for each new length.
        flash = torch.ops.aten._scaled_dot_product_flash_attention
        attended: Tensor = flash(query, key, value, is_causal=True, scale=scale)[0]
        return attended

    def synchronize(self) -> None:
        self._driver.call("cuCtxSetCurrent", self._context)
        super().synchronize()

    def _driver_launcher(self) -> Launcher:
        from hotshoe_cuda.launcher import DriverLauncher

        launcher = DriverLauncher(self._driver, self.architecture, self.where, self._enter)
        self._cleanups.append(launcher.close)
        return launcher

    def _enter(self) -> int:
        """Make this thread ready to launch, and return its stream."""
        self._driver.call("cuCtxSetCurrent", self._context)
        return torch._C._cuda_getCurrentRawStream(self.where.index)

    def _triton_launcher(self) -> Launcher | str:
        if not any(map(shutil.which, (os.environ.get("CC", "gcc"), "clang"))):
            return "it needs a C compiler: install gcc, or set CC"
        if not (virtual := self._virtual):
            return triton_launcher

        def launch(
            kernel: Any, grid: tuple[int, ...], arguments: Mapping[str, Any], /, **options: int
        ) -> None:
            # Triton refuses a pointer to memory that is not mapped, as a new cache's is.
            for value in arguments.values():
                if isinstance(value, Tensor):
                    virtual.commit(value, 1)
            triton_launcher(kernel, grid, arguments, **options)

        return launch
