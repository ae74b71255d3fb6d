"""Pooled requests in the engine: batches, overlap, fairness and aborts."""

import random
from contextlib import closing

import numpy as np
import pytest

from hotshoe import SamplingParams
from hotshoe.config import EngineConfig
from hotshoe.engine import Engine
from hotshoe.host import Host, Plugins
from hotshoe.messages import EngineRequest, PoolingRequest
from hotshoe.spec import Device, Offer
from tests.engine.harness import open_engine
from tests.engine.test_overlap import open_queued
from tests.host.fakes import plugin_of
from tests.pooling.tiny import WIDTH, encoder


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return encoder(tmp_path_factory.mktemp("bert"))


def requests(lengths, first_id=0, group=None):
    rng, params = random.Random(0), SamplingParams(max_tokens=0)
    pooling = PoolingRequest(WIDTH, activated=False)
    return [
        EngineRequest(i, rng.choices(range(60), k=length), params, group=group, pooling=pooling)
        for i, length in enumerate(lengths, first_id)
    ]


def vectors(engine, added):
    for request in added:
        engine.add_request(request)
    found = {}
    while engine.has_work:
        found |= {output.request_id: output.vector for output in engine.step()}
    assert engine.stats().num_used_blocks == 0
    assert all(len(vector) == 4 * WIDTH for vector in found.values())
    return found


MIXED = requests([1, 130, 33, 2, 64, 97, 12, 13, 128, 5] * 2)


def test_a_vector_does_not_depend_on_its_company(bert):
    with open_engine(bert, threads=2) as engine:
        together = vectors(engine, MIXED)
    with open_engine(bert, threads=1, max_num_seqs=1, enforce_eager=True) as engine:
        assert vectors(engine, MIXED) == together


@pytest.mark.parametrize("kind", ["encoder", "decoder"])
def test_overlapped_steps(bert, tiny_model, kind):
    model = bert if kind == "encoder" else tiny_model
    options = {"runner": "pooling", "max_num_batched_tokens": 130}
    with open_queued(model, 20, **options) as engine:
        found = vectors(engine, MIXED)
    with open_engine(model, threads=1, **options) as engine:
        expected = vectors(engine, MIXED)
    assert found.keys() == expected.keys()
    for key, vector in found.items():
        ours, theirs = (np.frombuffer(each, "<f4") for each in (vector, expected[key]))
        np.testing.assert_allclose(ours, theirs, atol=1e-3)


def test_an_encoders_cache_is_no_larger_than_two_steps_need(bert):
    with open_engine(bert, threads=1, max_num_seqs=8, max_num_batched_tokens=130) as engine:
        capacity = engine.model.capacity
        assert capacity.num_blocks == 2 * 130 // capacity.block_size + 8


def test_a_small_call_does_not_wait_for_a_large_one_and_aborts_stop_work(bert):
    with open_engine(bert, threads=1, max_num_batched_tokens=130) as engine:
        large = requests([130] * 50, group=0)
        for request in (*large, *requests([5], first_id=50)):
            engine.add_request(request)
        assert [output.request_id for _ in range(3) for output in engine.step()] == [0, 50, 1]
        for request in large:
            engine.abort(request.request_id)
        assert not engine.has_work
        assert engine.stats().num_used_blocks == 0


def test_steps_grow_only_for_an_input_that_needs_it(bert, monkeypatch):
    monkeypatch.setattr(Device, "step_tokens", 50)
    with open_engine(bert, threads=1) as engine:
        for request in requests([20, 20, 20, 130, 5], group=0):
            engine.add_request(request)
        assert [len(engine.step()) for _ in range(4)] == [2, 1, 1, 1]


def test_a_kernel_that_knows_only_causal_attention_is_passed_over(bert):
    def offer(need):
        yield Offer("eager", 1000, lambda: pytest.fail)

    plugins = Plugins.discover()
    plugins.add("older", lambda: plugin_of(hotshoe_attention_backends=offer))
    with closing(Engine(EngineConfig(model=str(bert), threads=1), Host(plugins))) as engine:
        [choice] = [each for each in engine.host.choices if each.need == "attention"]
    assert "older: attends only to earlier tokens" in choice.passed_over
