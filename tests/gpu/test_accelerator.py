"""What CUDA and XPU share, on a stand-in for PyTorch's runtime."""

import gc
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from hotshoe.spec import ConfigError, Memory
from hotshoe_triton.accelerator import attention, peaks
from hotshoe_triton.accelerator.device import Hardware
from hotshoe_triton.gpu import Architecture
from hotshoe_xpu.device import XpuGpu
from tests.gpu.fakes import FakeRuntime

ARC = Hardware("Fake Arc", "1.6", Architecture("xpu", 0, 1 << 17, 20, True, False), False)


def open_xpu(hardware=ARC, graph_class="XPUGraph"):
    return XpuGpu(hardware, FakeRuntime(graph_class), torch.device("cpu"))


@pytest.mark.parametrize("kind", ["cuda", "xpu"])
def test_a_step_is_warmed_up_then_captured_on_a_side_stream(kind, open_cuda):
    device = open_cuda() if kind == "cuda" else open_xpu()
    events = device.runtime.events
    replay = device.capture(lambda: events.append(f"run, collecting: {gc.isenabled()}"))
    replay()
    assert events == [
        *("side waits for default", "run, collecting: True", "synchronize", "empty cache"),
        *("begin on side in a new pool", "run, collecting: False", "end"),
        *("default waits for side", "replay"),
    ]
    device.capture(lambda: None)
    assert "begin on side in the first pool" in events


def test_a_failed_capture_is_ended_and_its_graph_kept():
    """Freeing any graph frees the cuBLAS workspace that the others replay into."""
    device, outcomes = open_xpu(), iter([1, 0])
    with pytest.raises(ZeroDivisionError):
        device.capture(lambda: 1 / next(outcomes))
    assert device.runtime.events[-2:] == ["end", "default waits for side"]
    assert device.runtime.current.name == "default"
    assert gc.isenabled()
    device.capture(lambda: None)
    assert "begin on side in the first pool" in device.runtime.events


def test_closing_a_broken_device_hides_no_error():
    def fail(where):
        calls.append(where)
        raise RuntimeError("an illegal memory access was encountered")

    device, calls = open_xpu(), []
    device.runtime.synchronize = fail
    device.close()
    assert calls


def test_an_xpu_without_graphs_runs_eagerly():
    assert [open_xpu().recorded_rows(count) for count in (1, 3, 257, 1025)] == [1, 4, 384, None]
    assert open_xpu(graph_class=None).recorded_rows(1) is None


def test_an_xpu_whose_graphs_fail_runs_without_them(caplog):
    def run():
        if not gc.isenabled():
            raise RuntimeError("Graph nodes cannot depend on events from outside the graph.")

    device = open_xpu()
    assert device.capture(run) is run
    assert device.recorded_rows(1) is None
    assert "without graphs, since one failed to record: Graph nodes" in caplog.text


def test_cudas_flash_attention_is_called_as_its_schema_says(open_cuda, monkeypatch):
    monkeypatch.setattr("hotshoe_cuda.device.can_use_flash_attention", lambda params: True)
    query, key = (torch.empty(1, *size, 64, device="meta").half() for size in [(8, 5), (2, 9)])
    assert open_cuda().attend(query, key, key, 0.1).shape == query.shape


def test_only_the_wanted_columns_are_copied():
    destination = torch.zeros(2, 4)
    open_xpu().copy_columns_to_device(destination, torch.arange(1.0, 9).view(2, 4), 3)
    assert destination.tolist() == [[1, 2, 3, 0], [5, 6, 7, 0]]


def test_the_chunks_of_a_long_prompt_gather_into_few_sizes_of_memory():
    cache = torch.randn(64, 2, 16, 1, 8)
    gathered = [attention._gather(cache, 2 * torch.arange(count) + 1) for count in range(33, 65)]
    assert gathered[-1].equal(cache[:, 1].flatten(0, 1))
    assert len({each.untyped_storage().nbytes() for each in gathered}) == 1


def test_an_xpu_that_cannot_say_what_is_free():
    def refuse(where):
        raise RuntimeError("doesn't support querying the available free memory")

    device = open_xpu()
    assert device.memory() == Memory(8 << 30, 7 << 30, shared=False)
    device.runtime.mem_get_info = refuse
    device.runtime.get_device_properties = lambda _: SimpleNamespace(total_memory=4 << 30)
    assert device.memory() == Memory(4 << 30, 3 << 30, shared=False)


def test_an_integrated_gpu_stays_within_the_hosts_memory(monkeypatch):
    host = Memory(6 << 30, 2 << 30, shared=True)
    monkeypatch.setattr("hotshoe_triton.accelerator.device.host_memory", lambda: host)
    assert open_xpu(replace(ARC, integrated=True)).memory() == host


def test_running_out_of_memory_names_the_fix(monkeypatch):
    def refuse(*arguments, **options):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(torch, "zeros", refuse)
    with pytest.raises(ConfigError, match=r"Fake Arc is out of memory.*8192 more.*--quantization"):
        open_xpu().allocate((1 << 32,), torch.float16)


def test_a_triton_without_intels_backend():
    assert "this Triton has no Intel backend: uninstall" in open_xpu().launcher()


def test_peaks_count_bytes_both_ways_and_two_operations_a_product(monkeypatch):
    ticks = iter(range(0, 1000, peaks._CALLS))
    monkeypatch.setattr(peaks, "time", SimpleNamespace(perf_counter=lambda: next(ticks)))
    found = peaks.measure_peaks(torch.device("cpu"), torch.float32, 32 * 128**2, lambda: None)
    assert (found.bytes_per_second, found.operations_per_second) == (8 * 128**2, 2 * 128**3)


@pytest.mark.parametrize(("capability", "scaled"), [(86, False), (89, True)])
def test_fp8_activations_need_the_hardware(open_cuda, monkeypatch, caplog, capability, scaled):
    assert not open_cuda(sm=capability).float8_activations
    monkeypatch.setenv("HOTSHOE_FP8_ACTIVATIONS", "1")
    assert open_cuda(sm=capability).float8_activations == scaled
    assert ("FP8 runs weight-only" in caplog.text) != scaled
