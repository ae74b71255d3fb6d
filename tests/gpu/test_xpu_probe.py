"""Each way in which an Intel GPU can be unusable gets one line with its fix."""

import os
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import hotshoe_xpu
from hotshoe.spec import Offer, PlatformNeed
from hotshoe_xpu import declarations, driver
from tests.gpu.fakes import check_against_header


@pytest.fixture
def ask(level_zero, monkeypatch, tmp_path):
    monkeypatch.setattr(driver, "DEVICE_NODES", tmp_path)

    def answer(library=level_zero, **settings):
        monkeypatch.setattr(hotshoe_xpu, "LIBRARIES", (library,))
        for name, value in settings.items():
            monkeypatch.setenv(f"FAKE_{name.upper()}", str(value))
        (found,) = hotshoe_xpu.hotshoe_platforms(PlatformNeed(1))
        return found

    return answer


@pytest.fixture
def xpu_torch(monkeypatch):
    properties = SimpleNamespace(name="Fake Arc", driver_version="1.6.32567")
    monkeypatch.setattr(torch.version, "xpu", "20250101")
    monkeypatch.setattr(torch.xpu, "is_available", lambda: True)
    monkeypatch.setattr(torch.xpu, "init", lambda: None)
    monkeypatch.setattr(torch.xpu, "current_device", lambda: 0)
    monkeypatch.setattr(torch.xpu, "get_device_properties", lambda _: properties)


def failing(result):
    return {"init": result, "init_drivers": result}


def test_declarations_agree_with_ze_api_h():
    folders = [*os.environ.get("CPATH", "").split(os.pathsep), "/usr/include"]
    headers = [Path(folder, "level_zero/ze_api.h") for folder in folders]
    if not any(each.exists() and "zeInitDrivers" in each.read_text() for each in headers):
        pytest.skip("needs the headers of Level Zero 1.10 or later, installed or on CPATH")
    signatures = [(f"__typeof__(&{name})", ours) for name, ours in declarations.FUNCTIONS.items()]
    check_against_header("level_zero/ze_api.h", "ze_result_t", declarations, signatures)


@pytest.mark.parametrize(
    ("settings", "words", "warns"),
    [
        ({"library": "/nowhere/libze_loader.so.1"}, "cannot be loaded.*libze1", False),
        (failing(0x78000001), "sees no Intel GPU.*compute runtime", False),
        ({"devices": ""}, "sees no Intel GPU", False),
        ({"devices": "n"}, "sees no Intel GPU", False),
        (failing(0x70010000), "render group", True),
        (failing(0x70020000), "lacks a library", True),
        (failing(0x78000002), "do not match: update", True),
        (failing(0x70000001), "reboot", True),
        (failing(0x7FFFFFFE), "zeInit failed with 0x7ffffffe", True),
    ],
)
def test_refusals(ask, xpu_torch, caplog, settings, words, warns):
    reason = ask(**settings).reason
    assert re.search(words, reason)
    assert "\n" not in reason
    assert (reason in caplog.text) == warns


def test_a_gpu_that_this_user_may_not_open(ask, tmp_path):
    # A dangling link is closed even to root.
    (tmp_path / "renderD128").symlink_to(tmp_path / "nothing")
    assert "render group" in ask(devices="").reason


def test_a_torch_without_xpu(ask, monkeypatch):
    monkeypatch.setattr(torch.version, "xpu", None)
    assert "without XPU support, so it cannot use the Fake Arc: run" in ask(devices="id").reason


def test_a_torch_that_sees_no_gpu(ask, xpu_torch, monkeypatch):
    monkeypatch.setattr(torch.xpu, "is_available", lambda: False)
    assert "but PyTorch does not" in ask().reason


def test_pytorch_is_the_first_to_initialize_the_driver(ask, xpu_torch, monkeypatch):
    """It sets ZES_ENABLE_SYSMAN, which the driver reads once. The fake has such a variable too."""
    monkeypatch.setattr(torch.xpu, "init", lambda: monkeypatch.setenv("FAKE_DEVICES", "d"))
    assert isinstance(ask(devices=""), Offer)


@pytest.mark.parametrize("age", ["new", "old driver", "old loader"])
def test_the_gpu_is_the_one_that_pytorch_uses(ask, xpu_torch, build_level_zero, age):
    settings = {
        "new": lambda: {"init": 0x7FFFFFFE},
        "old driver": lambda: {"init_drivers": 0x78000003},
        "old loader": lambda: {"library": build_level_zero("-DBEFORE_1_10")},
    }
    hardware = ask(devices="nid", **settings[age]()).build.args[0]
    found = hardware.architecture
    assert (hardware.name, hardware.integrated) == ("Fake Arc", False)
    assert (found.backend, found.shared_bytes, found.num_multiprocessors) == ("xpu", 128 << 10, 20)
