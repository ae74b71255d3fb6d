"""A device with a fingerprint, and the reference's kernels, into which faults can be planted.

The environment plants them, so that they reach other processes: FAULTS is `op=fault,...`.
"""

import ctypes
import os
import signal
import threading
from functools import partial

import torch

from hotshoe.reference.attention import PlainCache, attend
from hotshoe.reference.device import HostDevice
from hotshoe.reference.ops import BUILDERS
from hotshoe.spec import CacheLayout, CacheOffer, Offer, Projection, hookimpl

HOTSHOE_API_VERSION = 1


class FlakyDevice(HostDevice):
    kind = "flaky"
    asynchronous = True
    lost = False

    def fingerprint(self):
        return os.environ.get("FINGERPRINT", "driver 1") or None

    def copy_to_host(self, destination, source):
        if self.lost:
            raise RuntimeError("an illegal memory access was encountered")
        super().copy_to_host(destination, source)


class Parts:
    def __init__(self, target):
        self.target = target

    def bind(self, need):
        return BUILDERS[type(need)](need, self.target)

    def buffer(self, name, width):
        return torch.empty(2048, width, dtype=self.target.dtype)


def spoil(op, device, kernel, out, *arguments):
    fault = dict(pair.split("=") for pair in os.environ.get("FAULTS", "").split(",") if pair).get(
        op
    )
    kernel(out, *arguments)
    count = getattr(arguments[-1], "count", None)
    if fault == "wrong" or (fault == "one row" and count == 1):
        out.copy_(out + 1)
    elif fault == "many rows" and count > 500:
        out[500] = 0
    elif fault == "last column":
        out[:, -1] = 0
    elif fault == "out of memory":
        raise torch.OutOfMemoryError("tried to allocate 2 GiB")
    elif fault == "poison":
        device.lost = True
    elif fault == "crash":
        ctypes.string_at(8)
    elif fault == "killed":
        os.kill(os.getpid(), signal.SIGKILL)
    elif fault == "hung":
        for thread in threading.enumerate():
            if isinstance(thread, threading.Timer):
                thread.join()
        os.kill(os.getpid(), signal.SIGKILL)
    elif fault == "interrupted":
        raise KeyboardInterrupt


def build(need, target):
    is_fused = isinstance(need, Projection)
    kernel = need.decompose(Parts(target)) if is_fused else Parts(target).bind(need)
    if callable(kernel):
        return partial(spoil, need.name, target.device, kernel)
    for method in ("lookup", "project"):
        setattr(kernel, method, partial(spoil, method, target.device, getattr(kernel, method)))
    return kernel


def build_cache(need, target):
    cache = PlainCache(need, target)
    if "write" in os.environ.get("FAULTS", ""):
        write = cache.write
        cache.write = lambda stored, key, value, step: write(stored, value, key, step)
    if "copy_blocks" in os.environ.get("FAULTS", ""):
        cache.copy_blocks = lambda *_: None
    return cache


@hookimpl
def hotshoe_platforms(need):
    yield Offer(FlakyDevice.kind, -1, partial(FlakyDevice, need.threads))


@hookimpl
def hotshoe_kernels(need, target):
    if isinstance(target.device, FlakyDevice):
        yield Offer("flaky", 10, partial(build, need, target))


@hookimpl
def hotshoe_cache_backends(need, target):
    if isinstance(target.device, FlakyDevice):
        layout = PlainCache(need, target).layout
        yield CacheOffer("flaky", 10, partial(build_cache, need, target), layout=layout)


@hookimpl
def hotshoe_attention_backends(need, layout, target):
    if isinstance(target.device, FlakyDevice) and layout.name == CacheLayout.PLAIN:
        kernel = partial(attend, need)
        yield Offer("flaky", 10, lambda: partial(spoil, need.name, target.device, kernel))
