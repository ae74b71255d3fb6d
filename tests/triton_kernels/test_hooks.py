"""What the plugin offers and refuses, and what it costs where there is no GPU."""

import os
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

import hotshoe_triton
from hotshoe.errors import NoOfferError
from hotshoe.host import Host
from hotshoe.spec import Add, Attention, CacheLayout, CacheNeed, Refusal, Target
from hotshoe_triton.interpreter import Interpreter

ATTENTION = Attention(4, 0.1, CacheNeed(2, 64))
PLAIN = CacheLayout(CacheLayout.PLAIN, 16, 2 * 16 * 2 * 64 * 2)

ON_THE_CPU = """
import sys, torch
from hotshoe.host import Host
from hotshoe.spec import Attention, CacheNeed, Carry, Target

host = Host.discover({"platform": "reference"})
target = Target(host.open_device(), torch.float32)
host.kernel(Carry(), target)
host.attention(Attention(4, 0.1, CacheNeed(2, 64)), target)
assert "triton" not in repr(host.choices), host.choices
assert not {"triton", "hotshoe_triton.backend", "hotshoe_triton.interpreter"} & set(sys.modules)
"""


def answers(target, layout=PLAIN):
    return [
        *hotshoe_triton.hotshoe_kernels(Add(), target),
        *hotshoe_triton.hotshoe_cache_backends(ATTENTION.cache, target),
        *hotshoe_triton.hotshoe_attention_backends(ATTENTION, layout, target),
    ]


def test_is_silent_and_unloaded_on_the_cpu():
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    subprocess.run([sys.executable, "-c", ON_THE_CPU], check=True, env=environment)


def test_the_interpreter_says_how_to_turn_it_on(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with pytest.raises(NoOfferError, match="set TRITON_INTERPRET=1"):
        Host.discover().open_device("interpreter")


def test_refuses_with_the_launchers_reason():
    gpu = Interpreter()
    gpu.launcher = lambda: "no C compiler: install gcc"
    assert answers(Target(gpu, torch.half)) == [Refusal("triton", "no C compiler: install gcc")] * 3


def test_refuses_bfloat16_without_its_arithmetic():
    for answer in answers(Target(Interpreter(), torch.bfloat16)):
        assert "--dtype float16" in answer.reason


def test_no_tensor_holds_more_than_one_layers_cache():
    """An Arc A770 has 16 GiB, and refuses a tensor of 4."""
    (offer,) = hotshoe_triton.hotshoe_cache_backends(
        ATTENTION.cache, Target(Interpreter(), torch.half)
    )
    caches = offer.build().allocate(3, 4)
    assert len({cache.untyped_storage().data_ptr() for cache in caches}) == 4


def test_attention_refuses_another_layout():
    *others, attention = answers(Target(Interpreter(), torch.half), replace(PLAIN, name="panels"))
    assert "not panels" in attention.reason
    assert all(offer.recordable for offer in others)
