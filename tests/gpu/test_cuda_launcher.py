"""Real cubins through the fake driver, with their parameters read as their PTX declares them."""

import ctypes
import re
import struct
import threading
from types import SimpleNamespace

import pytest
import torch
import triton
import triton.language as tl

from hotshoe.spec import (
    Codes,
    ConfigError,
    DenseWeight,
    Float8Weight,
    Gate,
    Linear,
    Projection,
    RmsNorm,
    Rows,
    Scales,
    Target,
)
from hotshoe_cuda import hotshoe_kernels

_FORMATS = {"u64": "Q", "u32": "i", "b32": "i", "f32": "f", "u8": "?", "b8": "?", "b64": "Q"}
_HOOK = ctypes.CFUNCTYPE(
    None, ctypes.POINTER(ctypes.c_uint), ctypes.c_void_p, ctypes.POINTER(ctypes.c_void_p)
)


@triton.jit
def mixed(flag, out, unit, absent, scale, large, count, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    tl.store(out + at * unit, (at + large) * scale, mask=(at < count) & flag)


@triton.jit
def square(out, x, SIZE: tl.constexpr):
    cells = tl.arange(0, SIZE)[:, None] * SIZE + tl.arange(0, SIZE)[None, :]
    tl.store(out + cells, tl.dot(tl.load(x + cells), tl.load(out + cells)))


@triton.jit
def described(x):
    tiles = tl.make_tensor_descriptor(x, [64, 64], [64, 1], [16, 64])
    tiles.store([0, 0], tiles.load([16, 0]))


@pytest.fixture
def launches(libcuda, monkeypatch):
    """Notes each launch. The trial kernel is also carried out, from the bytes that it was given."""
    seen, compiled, compile_kernel = [], [], triton.compile

    def compile_and_keep(*arguments, **options):
        compiled.append(compile_kernel(*arguments, **options))
        return compiled[-1]

    @_HOOK
    def on_launch(sizes, stream, parameters):
        kernel = compiled[-1]
        entry = re.search(r"\.entry \w+\((.*?)\)", kernel.asm["ptx"], re.DOTALL)[1]
        formats = [_FORMATS[name] for name in re.findall(r"\.param \.(\w+)", entry)]
        values = [
            struct.unpack(each, ctypes.string_at(parameters[index], struct.calcsize(each)))[0]
            for index, each in enumerate(formats)
        ]
        if kernel.name == "trial":
            out, small, large, scale, *_ = values
            result = (torch.arange(sizes[0] * 32) + small + (large >> 38)) * scale
            ctypes.memmove(out, result.data_ptr(), result.nbytes)
        else:
            seen.append(SimpleNamespace(kernel=kernel, values=values, sizes=sizes[:7], on=stream))

    monkeypatch.setattr(triton, "compile", compile_and_keep)
    hook = ctypes.c_void_p.in_dll(ctypes.CDLL(libcuda), "fake_on_launch")
    hook.value = ctypes.cast(on_launch, ctypes.c_void_p).value
    yield seen
    hook.value = None


def mixed_arguments(out, **changed):
    usual = {"flag": True, "unit": 1, "absent": None, "scale": 0.25, "large": 2**40, "count": -5}
    return {"BLOCK": 64, **usual, "out": out, **changed}


def test_parameters_are_laid_out_as_the_ptx_declares(open_cuda, launches):
    out = torch.zeros(64)
    open_cuda().launcher()(mixed, (3, 2), mixed_arguments(out), num_warps=2)
    (launch,) = launches
    assert launch.values[:5] == [True, out.data_ptr(), 0.25, 2**40, -5]
    assert launch.values[5:] in ([0], [0, 0])  # The scratch pointers.
    assert (launch.sizes, launch.on) == ([3, 2, 1, 64, 1, 1, 0], 0xF00D)


def test_a_kernel_is_compiled_once_for_each_specialization(open_cuda, launches, count):
    launch, out = open_cuda().launcher(), torch.zeros(68)
    for changed, is_new in [
        ({}, True),
        ({"count": 7, "scale": 3.0, "out": out[4:]}, False),
        ({"count": 32}, True),
        ({"out": out[1:]}, True),
        ({"unit": 2}, True),
    ]:
        before = count("modules")
        launch(mixed, (1,), mixed_arguments(out) | changed, num_warps=2)
        assert count("modules") - before == is_new
    assert launches[1].values[1:5] == [out[4:].data_ptr(), 3.0, 2**40, 7]
    assert [each.kernel.asm["ttir"].count("tt.divisibility") for each in launches] == [
        2,
        2,
        3,
        1,
        2,
    ]
    launch(mixed, (0,), mixed_arguments(out))
    assert len(launches) == 5


def test_another_thread_gets_the_context(open_cuda, launches):
    launch, arguments = open_cuda().launcher(), mixed_arguments(torch.zeros(64))
    thread = threading.Thread(target=lambda: launch(mixed, (1,), arguments, num_warps=2))
    thread.start()
    thread.join()
    assert len(launches) == 1


def test_shared_memory_past_48_kib_is_asked_for_or_refused(open_cuda, launches):
    arguments = dict.fromkeys(("out", "x"), torch.zeros(128, 128).half()) | {"SIZE": 128}
    open_cuda().launcher()(square, (1,), arguments, num_warps=8)
    assert launches[0].sizes[6] == launches[0].kernel.metadata.shared > 48 << 10
    with pytest.raises(triton.OutOfResources, match="shared memory"):
        open_cuda(shared=48 << 10).launcher()(square, (1,), arguments, num_warps=8)


def test_a_kernel_that_needs_scratch_memory_gets_it(open_cuda, launches):
    open_cuda().launcher()(described, (2,), {"x": torch.zeros(64, 64).half()})
    (launch,) = launches
    assert launch.kernel.metadata.global_scratch_size
    assert launch.values[1]


def test_a_projection_is_launched_without_a_c_compiler(open_cuda, launches, monkeypatch):
    monkeypatch.setenv("PATH", "/nowhere")
    device = open_cuda(sm=86, shared=99 << 10)
    weight, norm = DenseWeight(torch.zeros(128, 256).bfloat16()), RmsNorm(torch.ones(256), 0.5)
    (offer,) = hotshoe_kernels(Projection(Linear((weight,)), norm), Target(device, torch.bfloat16))
    out, x = torch.zeros(2, 4, 320).bfloat16()
    rows = Rows(torch.tensor([3]).numpy(), torch.tensor([3]).int())
    offer.build()(out[:, :128], x[:, :256], rows)
    (launch,) = launches
    assert launch.values[:5] == [out.data_ptr(), 320, x.data_ptr(), 320, rows.device.data_ptr()]
    assert 0.5 in launch.values
    assert "through the driver launcher" in device.describe()["kernels"]


def test_the_kernels_around_a_scaled_matmul_compile(open_cuda, launches, monkeypatch):
    monkeypatch.setenv("HOTSHOE_FP8_ACTIVATIONS", "1")
    codes = Codes.from_bytes(torch.zeros(16, 128, dtype=torch.uint8))
    linear = Linear((Float8Weight(codes, Scales(torch.ones(16, 1), 128)),) * 2, torch.ones(32))
    need, target = Projection(linear, gate=Gate("silu")), Target(open_cuda(sm=89), torch.bfloat16)
    (offer,) = hotshoe_kernels(need, target)
    x, count = torch.zeros(1025, 128).bfloat16(), torch.tensor([1025]).int()
    offer.build()(x.new_zeros(1025, 16), x, Rows(count.numpy(), count))
    assert [each.kernel.name for each in launches] == ["round_to_float8", "look_up", "finish"]
    assert "ld.global.v4" in launches[-1].kernel.asm["ptx"]


@pytest.mark.parametrize(
    ("settings", "words"),
    [({"load": 1}, "INVALID_IMAGE.*update the NVIDIA driver"), ({}, "gave the wrong result")],
)
def test_with_no_working_launcher_it_says_why(open_cuda, monkeypatch, caplog, settings, words):
    monkeypatch.setenv("PATH", "/nowhere")
    monkeypatch.delenv("CC", raising=False)
    device = open_cuda(**settings)
    assert re.search(f"{words}.* needs a C compiler: install gcc", device.launcher())
    assert device.describe()["kernels"].startswith("plain PyTorch, since")
    assert caplog.text.count("runs slowly") == 1


def test_without_triton_it_says_so(open_cuda, monkeypatch):
    monkeypatch.setattr("hotshoe_triton.accelerator.launchers.find_spec", lambda name: None)
    assert "Triton is not installed: reinstall PyTorch's CUDA build" in open_cuda().launcher()


def test_tritons_launcher_is_given_only_mapped_addresses(open_cuda, monkeypatch):
    def read_first(kernel, grid, arguments):
        firsts.append(arguments["cache"][0].item())

    monkeypatch.setattr("hotshoe_cuda.device.triton_launcher", read_first)
    device, firsts = open_cuda(), []
    cache = device.reserve((2, 1 << 24), torch.uint8)[1]
    device.launchers()["triton"]()(mixed, (1,), {"cache": cache})
    assert firsts == [0]


def test_the_launcher_can_be_chosen(open_cuda, monkeypatch):
    monkeypatch.setenv("HOTSHOE_CUDA_LAUNCHER", "triton")
    assert list(open_cuda().launchers()) == ["triton"]
    monkeypatch.setenv("HOTSHOE_CUDA_LAUNCHER", "nvcc")
    with pytest.raises(ConfigError, match="use driver or triton"):
        open_cuda().launcher()
