"""Zeroed memory that is committed on first use, in huge pages where the system allows."""

import contextlib
import mmap

import torch
from torch import Tensor

from hotshoe.spec import ConfigError
from hotshoe_cpu.geometry import LINE_BYTES, round_up

_HUGE_PAGE = 2 << 20
_REGION_BYTES = 64 << 20


def map_pages(num_bytes: int, huge: bool) -> Tensor:
    """Bytes that are unmapped with the last tensor that views them."""
    try:
        pages = mmap.mmap(-1, num_bytes + _HUGE_PAGE, access=mmap.ACCESS_COPY)
    except OSError as error:
        raise ConfigError(
            f"cannot reserve {num_bytes / 2**30:.1f} GiB ({error.strerror}): raise `ulimit -v`, or "
            "ask for less with a smaller model, quantization or kv_cache_memory"
        ) from None
    # Only Linux has the advice, and it may be built without it.
    with contextlib.suppress(AttributeError, OSError):
        pages.madvise(mmap.MADV_HUGEPAGE if huge else mmap.MADV_NOHUGEPAGE)
    region = torch.frombuffer(pages, dtype=torch.uint8)
    start = -region.data_ptr() % _HUGE_PAGE
    return region[start : start + num_bytes]


class Arena:
    """Packs allocations end to end, so that each does not waste the rest of its last huge page."""

    def __init__(self) -> None:
        self._free = torch.empty(0, dtype=torch.uint8)

    def allocate(self, num_bytes: int) -> Tensor:
        size = round_up(num_bytes, LINE_BYTES)
        if size >= _REGION_BYTES:
            return map_pages(num_bytes, huge=True)
        if size > len(self._free):
            self._free = map_pages(max(_REGION_BYTES, 8 * size), huge=True)
        allocation, self._free = self._free[:num_bytes], self._free[size:]
        return allocation
