"""A GPU whose memory, streams and graphs are PyTorch's."""

import ctypes
import gc
import logging
import math
import os
from abc import abstractmethod
from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from hotshoe.spec import ConfigError, Memory, Peaks, host_memory
from hotshoe_triton.accelerator.launchers import Maker, first_working
from hotshoe_triton.accelerator.peaks import measure_peaks
from hotshoe_triton.gpu import Architecture, Gpu, Launcher

logger = logging.getLogger("hotshoe")

FLOAT8_VARIABLE = "HOTSHOE_FP8_ACTIVATIONS"

_BUCKETS = (1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 192, 256, *range(384, 1025, 128))
"""Past the last, kernels take longer than Python takes to launch them."""
_LARGEST_STAGED_BYTES = 16 << 20
_LARGE_MEMORY_BYTES = 60 << 30


@dataclass(frozen=True)
class Hardware:
    """What a driver says of its GPU."""

    name: str
    driver: str
    architecture: Architecture
    integrated: bool
    """Its memory is the host's."""


class Accelerator(Gpu):
    """`runtime` is `torch.cuda` or its like. Work is queued on the calling thread's stream."""

    asynchronous = True

    def __init__(self, hardware: Hardware, runtime: Any, where: torch.device) -> None:
        self.hardware = hardware
        self.architecture = hardware.architecture
        self.runtime = runtime
        self.where = where
        self.step_tokens = 8192 if self._free_and_total()[1] >= _LARGE_MEMORY_BYTES else 2048
        self.float8_activations = _wants_float8_activations(hardware)
        self._capture_stream = runtime.Stream(where)
        # They share a memory pool and cuBLAS's workspace, so none is freed before the others,
        # not even one whose capture was interrupted.
        self._graphs: list[Any] = []
        self._cleanups: list[Callable[[], None]] = []

    @abstractmethod
    def launchers(self) -> Mapping[str, Maker]:
        """Ways to run Triton kernels, by name. The first that passes a trial is used."""

    @abstractmethod
    def begin_graph(self, pool: object) -> Any:
        """A PyTorch graph that has begun to capture the current stream."""

    def describe(self) -> Mapping[str, str]:
        name, launcher = self._launching
        kernels = f"plain PyTorch, since {launcher}" if isinstance(launcher, str) else name
        return {
            "name": self.hardware.name,
            "driver": self.hardware.driver,
            "kernels": kernels,
            "FP8": "weights and long prompts' inputs" if self.float8_activations else "weight-only",
        }

    def fingerprint(self) -> str:
        return f"{self.hardware}, torch {torch.__version__}, {self._launching[0]}"

    def launcher(self) -> Launcher | str:
        return self._launching[1]

    def memory(self) -> Memory:
        self.runtime.empty_cache()
        free, total = self._free_and_total()
        if not self.hardware.integrated:
            return Memory(total, free, shared=False)
        # The driver counts the page cache as used, and knows no container limit.
        host = host_memory()
        room = total - self.runtime.memory_reserved(self.where)
        return Memory(min(total, host.total), min(room, host.free), shared=True)

    def allocate(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        try:
            return torch.zeros(shape, dtype=dtype, device=self.where)
        except torch.OutOfMemoryError:
            memory = self.memory()
            raise ConfigError(
                f"the {self.hardware.name} is out of memory ({memory.free >> 20} MiB free of "
                f"{memory.total >> 20}, and {math.prod(shape) * dtype.itemsize >> 20} more are "
                "needed): stop other programs on it, use --quantization, or take a smaller model"
            ) from None

    def allocate_host(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        return self._pinned(shape, dtype).zero_()

    def copy_to_device(self, destination: Tensor, source: Tensor) -> None:
        if source.nbytes > _LARGEST_STAGED_BYTES:
            destination.copy_(source)
            return
        # PyTorch reuses a pinned block only after the copies from it have finished.
        staged, source = self._pinned(source.shape, source.dtype), source.contiguous()
        ctypes.memmove(staged.data_ptr(), source.data_ptr(), source.nbytes)
        destination.copy_(staged, non_blocking=True)

    def copy_columns_to_device(self, destination: Tensor, source: Tensor, count: int) -> None:
        # PyTorch copies to a temporary on the device, and spreads the rows from there.
        self.copy_to_device(destination[:, :count], source[:, :count])

    def start_copy_to_host(self, destination: Tensor, source: Tensor) -> Callable[[], None]:
        destination.copy_(source, non_blocking=True)
        copied = self.runtime.current_stream(self.where).record_event()
        return lambda: copied.synchronize()

    def recorded_rows(self, count: int) -> int | None:
        return _BUCKETS[bisect_left(_BUCKETS, count)] if count <= _BUCKETS[-1] else None

    def capture(self, run: Callable[[], None]) -> Callable[[], None]:
        with self._on_capture_stream():
            # Compiling, loading and making cuBLAS's workspace are not allowed within a capture.
            run()
            self.synchronize()
            # A graph's pool and the driver cannot use what PyTorch has cached, nor have it freed.
            self.runtime.empty_cache()
            with _without_collection():
                graph = self.begin_graph(self._graphs[0].pool() if self._graphs else None)
                try:
                    run()
                finally:
                    graph.capture_end()
                    self._graphs.append(graph)
        return _Replay(graph, run)

    def measure_peaks(self, dtype: torch.dtype) -> Peaks:
        # Quantized weights are multiplied in 16 bits.
        dtype = dtype if dtype.is_floating_point else torch.float16
        peaks = measure_peaks(self.where, dtype, self.memory().free, self.synchronize)
        self.runtime.empty_cache()
        return peaks

    def close(self) -> None:
        # After a fault every call fails, and would hide the error that tells of it.
        with suppress(RuntimeError):
            self.synchronize()
            self._graphs.clear()
            while self._cleanups:
                self._cleanups.pop()()

    def synchronize(self) -> None:
        self.runtime.synchronize(self.where)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        """PyTorch's attention on [1, heads, tokens, head size], for a sequence's last queries."""
        num_queries, num_keys = query.shape[2], key.shape[2]
        visible = None
        if num_queries < num_keys:
            visible = query.new_ones((num_queries, num_keys), dtype=torch.bool)
            visible.tril_(num_keys - num_queries)
        return functional.scaled_dot_product_attention(
            query, key, value, visible, is_causal=visible is None, scale=scale, enable_gqa=True
        )

    def _free_and_total(self) -> tuple[int, int]:
        free, total = self.runtime.mem_get_info(self.where)
        return free, total

    def _pinned(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=self.where.type != "cpu")

    @contextmanager
    def _on_capture_stream(self) -> Iterator[None]:
        """The default stream cannot be captured."""
        usual = self.runtime.current_stream(self.where)
        self._capture_stream.wait_stream(usual)
        try:
            with self.runtime.stream(self._capture_stream):
                yield
        finally:
            usual.wait_stream(self._capture_stream)

    @cached_property
    def _launching(self) -> tuple[str, Launcher | str]:
        name, launcher = first_working(self.launchers(), self)
        if isinstance(launcher, str):
            logger.warning("The GPU runs slowly, on plain PyTorch kernels, since %s", launcher)
        return name, launcher


@dataclass(frozen=True)
class _Replay:
    graph: Any
    run: Callable[[], None]
    """Holds the tensors whose addresses the graph has."""

    def __call__(self) -> None:
        self.graph.replay()


def _wants_float8_activations(hardware: Hardware) -> bool:
    wanted = os.environ.get(FLOAT8_VARIABLE) or "0"
    if wanted not in ("0", "1"):
        raise ConfigError(f"{FLOAT8_VARIABLE} is {wanted!r}: use 0 or 1")
    if wanted == "1" and not hardware.architecture.has_float8:
        logger.warning("FP8 runs weight-only: the %s has no FP8 arithmetic", hardware.name)
    return wanted == "1" and hardware.architecture.has_float8


@contextmanager
def _without_collection() -> Iterator[None]:
    """Freeing an old graph or cache calls the driver, which would spoil a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
