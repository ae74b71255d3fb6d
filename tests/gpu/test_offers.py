"""The offers of PyTorch's kernels, through the conformance suite on host tensors."""

import os
import subprocess
import sys

import pytest
import torch

import hotshoe_cuda
import hotshoe_triton
from hotshoe import reference
from hotshoe.config import EngineConfig
from hotshoe.engine import Engine
from hotshoe.host import Host, Plugins
from hotshoe.messages import EngineRequest
from hotshoe.params import SamplingParams
from hotshoe.spec import Offer
from hotshoe.testing import Subject, conformance_cases, tiny_llama
from tests.gpu.fakes import HERE
from tests.host.fakes import plugin_of, plugins_of


@pytest.fixture
def cuda_without_triton(open_cuda, monkeypatch):
    monkeypatch.setattr("hotshoe_triton.accelerator.launchers.find_spec", lambda name: None)
    return plugin_of(
        hotshoe_platforms=lambda: [Offer("cuda", 1, open_cuda)],
        hotshoe_kernels=hotshoe_cuda.hotshoe_kernels,
        hotshoe_attention_backends=hotshoe_cuda.hotshoe_attention_backends,
    )


def test_flash_attention_conforms(cuda_without_triton):
    plugins = plugins_of(cuda=cuda_without_triton, triton=hotshoe_triton, reference=reference)
    names = "gqa7-80", "mha-64", "long-prefill", "offsets-past-2*", "window-16", "small-heads"
    with Subject("cuda", torch.bfloat16, plugins=plugins, threads=1, quick=True) as subject:
        found = [
            case.run(subject) for case in conformance_cases(*(f"attention/{n}" for n in names))
        ]
    refused = {result.case for result in found if "cuda refuses" in result.detail}
    assert refused == {"attention/window-16", "attention/small-heads"}
    assert [each for each in found if each.status != "passed" and each.case not in refused] == []


def test_a_model_runs_without_triton(cuda_without_triton, tmp_path, monkeypatch):
    """On a cache that is mapped as it grows, and that is swapped to pinned memory."""
    monkeypatch.setenv("HOTSHOE_CACHE_DIR", str(tmp_path / "cache"))
    model = tiny_llama(tmp_path / "model", dtype=torch.float16, head_dim=16)
    plugins = Plugins.discover()
    plugins.add("fake", lambda: cuda_without_triton)
    tokens = {}
    for device, plugin in ("cpu", "reference"), ("cuda", "fake"):
        config = EngineConfig(model=str(model), device=device, swap_space=0.01, threads=1)
        engine = Engine(config, Host(plugins, {"platform": plugin}))
        engine.add_request(EngineRequest(0, list(range(40)), SamplingParams(temperature=0)))
        tokens[device] = []
        while engine.has_work:
            tokens[device] += [each for output in engine.step() for each in output.token_ids]
        engine.close()
    assert tokens["cuda"] == tokens["cpu"]
    assert {choice.offer for choice in engine.host.choices if choice.need == "attention"} == {
        "pytorch"
    }


def test_beside_the_triton_kernels():
    # Triton reads the variable as kernels are defined, so this needs a process of its own.
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-p",
        "no:cacheprovider",
        HERE / "interpreted.py",
    ]
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
