"""Tensors whose addresses are fixed at once, and whose memory is mapped as it is needed."""

import math
import weakref
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from hotshoe_cuda.declarations import CONSTANTS
from hotshoe_cuda.driver import Driver, DriverError


@dataclass
class _Reservation:
    address: int
    size: int
    mapped: bytearray
    """One for each page that has memory."""
    mappings: list[tuple[int, int]] = field(default_factory=list)
    """Addresses and sizes. The driver unmaps only what it mapped as one."""


class VirtualMemory:
    """`runtime` is `torch.cuda`, and `device` is the driver's name for `where`."""

    def __init__(self, driver: Driver, device: int, runtime: Any, where: torch.device) -> None:
        self._driver = driver
        self._runtime = runtime
        self._where = where
        location = {"type": CONSTANTS["CU_MEM_LOCATION_TYPE_DEVICE"], "id": device}
        self._properties = driver.ffi.new(
            "CUmemAllocationProp *",
            {"type": CONSTANTS["CU_MEM_ALLOCATION_TYPE_PINNED"], "location": location},
        )
        self._access = driver.ffi.new(
            "CUmemAccessDesc *",
            {"location": location, "flags": CONSTANTS["CU_MEM_ACCESS_FLAGS_PROT_READWRITE"]},
        )
        self._page: int = driver.fetch(
            "cuMemGetAllocationGranularity",
            self._properties,
            CONSTANTS["CU_MEM_ALLOC_GRANULARITY_RECOMMENDED"],
        )
        self._reservations: dict[int, _Reservation] = {}

    def reserve(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Its addresses and memory are given back when its last view dies."""
        num_bytes = math.prod(shape) * dtype.itemsize
        num_pages = max(1, math.ceil(num_bytes / self._page))
        size = num_pages * self._page
        address = self._driver.fetch("cuMemAddressReserve", size, self._page, 0, 0)
        self._reservations[address] = _Reservation(address, size, bytearray(num_pages))
        tensor = self._bytes_at(address, num_bytes)
        weakref.finalize(tensor.untyped_storage(), self._release, address).atexit = False
        return tensor.view(dtype).view(tuple(shape))

    def commit(self, part: Tensor, num_bytes: int) -> None:
        """Map zeros wherever these bytes from its start have no memory, or raise `MemoryError`."""
        if not (reservation := self._reservations.get(part.untyped_storage().data_ptr())):
            return
        offset, mapped = part.data_ptr() - reservation.address, reservation.mapped
        stop, end = offset // self._page, math.ceil((offset + num_bytes) / self._page)
        while (start := mapped.find(0, stop, end)) >= 0:
            stop = mapped.find(1, start, end)
            stop = end if stop < 0 else stop
            mapping = reservation.address + start * self._page, (stop - start) * self._page
            self._fill(*mapping)
            reservation.mappings.append(mapping)
            mapped[start:stop] = b"\1" * (stop - start)

    def _fill(self, address: int, size: int) -> None:
        for _ in range(2):
            try:
                self._map(address, size)
            except DriverError as error:
                if not error.is_out_of_memory:
                    raise
                self._runtime.empty_cache()
            else:
                self._bytes_at(address, size).zero_()
                return
        raise MemoryError(f"the GPU has no room for {size >> 20} MiB more of KV cache")

    def _map(self, address: int, size: int) -> None:
        handle = self._driver.fetch("cuMemCreate", size, self._properties, 0)
        with ExitStack() as always, ExitStack() as on_failure:
            # A mapping keeps its memory alive.
            always.callback(self._driver.call, "cuMemRelease", handle)
            self._driver.call("cuMemMap", address, size, 0, handle, 0)
            on_failure.callback(self._driver.call, "cuMemUnmap", address, size)
            self._driver.call("cuMemSetAccess", address, size, self._access, 1)
            on_failure.pop_all()

    def _release(self, address: int) -> None:
        reservation = self._reservations.pop(address)
        # Unmapping does not always wait for the kernels that use the memory.
        self._runtime.synchronize(self._where)
        for mapping in reservation.mappings:
            self._driver.call("cuMemUnmap", *mapping)
        self._driver.call("cuMemAddressFree", address, reservation.size)

    def _bytes_at(self, address: int, size: int) -> Tensor:
        # The CUDA array interface would ask the driver about the address, which is not mapped yet.
        storage = torch._C._construct_storage_from_data_pointer(address, self._where, size)
        return torch.empty(0, dtype=torch.uint8, device=self._where).set_(storage, 0, (size,), (1,))
