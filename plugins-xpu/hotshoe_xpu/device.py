"""An Intel GPU as a Hotshoe device."""

import logging
import os
import shutil
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

from hotshoe_triton.accelerator.device import Accelerator
from hotshoe_triton.accelerator.launchers import Maker
from hotshoe_triton.gpu import Launcher
from hotshoe_triton.launch import triton_launcher

logger = logging.getLogger("hotshoe")


class XpuGpu(Accelerator):
    kind = "xpu"
    collective_backend = "xccl"

    def describe(self) -> Mapping[str, str]:
        graphs = "yes" if self._has_graphs else "no: they need a newer PyTorch or driver"
        return {**super().describe(), "graphs": graphs}

    def launchers(self) -> Mapping[str, Maker]:
        return {"triton": _triton_launcher}

    def recorded_rows(self, count: int) -> int | None:
        return super().recorded_rows(count) if self._has_graphs else None

    def capture(self, run: Callable[[], None]) -> Callable[[], None]:
        try:
            return super().capture(run) if self._has_graphs else run
        except RuntimeError as error:  # Not every GPU, driver and library can be recorded.
            logger.warning("Steps run without graphs, since one failed to record: %s", error)
            self._has_graphs = False
            return run

    def begin_graph(self, pool: object) -> Any:
        graph = self.runtime.XPUGraph()
        graph.capture_begin(pool=pool)
        return graph

    @cached_property
    def _has_graphs(self) -> bool:
        return hasattr(self.runtime, "XPUGraph")

    def _free_and_total(self) -> tuple[int, int]:
        try:
            return super()._free_and_total()
        except RuntimeError:  # Many Intel GPUs cannot say how much is free.
            total = self.runtime.get_device_properties(self.where).total_memory
            return total - self.runtime.memory_reserved(self.where), total


def _triton_launcher() -> Launcher | str:
    from triton.backends import backends

    if "intel" not in backends:
        return (
            "this Triton has no Intel backend: uninstall triton, then reinstall PyTorch's XPU "
            "build, which brings Intel's"
        )
    if not any(map(shutil.which, (os.environ.get("CXX", "g++"), "clang++", "icpx"))):
        return "it needs a C++ compiler: install g++, or set CXX"
    return triton_launcher
