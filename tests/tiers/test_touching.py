"""Blank blocks are written ahead while the engine is idle."""

import itertools

import pytest
import torch

from tests.engine.harness import open_engine, request
from tests.engine.test_overlap import open_queued
from tests.tiers.helpers import BLOCK, HIT, PROMPT, ask


@pytest.fixture(autouse=True)
def two_blocks_at_first(monkeypatch):
    monkeypatch.setattr("hotshoe.engine.touching._FIRST_TOKENS", 2 * BLOCK)
    monkeypatch.setattr("hotshoe.engine.touching._PIECE_BYTES", 1000)


def touched(engine, num_pieces=None):
    """The blocks that idle work has zeroed whole, of the first 40 that were never used."""
    first = engine.model.blocks.num_reached
    parts = [cache[first:40].view(torch.uint8) for cache in engine.model.storage.caches]
    for part in parts:
        part.fill_(1)
    list(itertools.islice(engine.idle_work(), num_pieces))
    blocks = [
        first + at for at, each in enumerate(zip(*parts, strict=True)) if not torch.cat(each).any()
    ]
    for part in parts:
        part.zero_()
    return blocks


def test_it_keeps_ahead_by_what_the_last_busy_period_took(tiny_model):
    with open_engine(tiny_model, threads=1) as engine:
        assert touched(engine, num_pieces=1) == []
        assert touched(engine) == [0, 1]
        assert touched(engine) == []
        _, reply = ask(engine)
        # Seven were taken, and the last of them is blank again.
        assert touched(engine) == list(range(7, 13))
        assert ask(engine) == (HIT, reply)
        assert touched(engine) == []


def test_without_prefix_caching_the_same_blocks_serve_again(tiny_model):
    with open_engine(tiny_model, threads=1, enable_prefix_caching=False) as engine:
        ask(engine)
        assert touched(engine) == []


def test_it_stops_at_the_end_of_the_cache(tiny_model):
    with open_engine(tiny_model, threads=1) as probe:
        size = 9 * probe.model.capacity.block_bytes
    with open_engine(tiny_model, threads=1, kv_cache_memory=size) as engine:
        ask(engine)
        assert touched(engine) == [7, 8]


def test_a_busy_engine_and_a_gpu_do_none(tiny_model):
    with open_engine(tiny_model, threads=1) as engine:
        engine.add_request(request(0, PROMPT))
        assert not list(engine.idle_work())
    with open_queued(tiny_model) as engine:
        assert not list(engine.idle_work())
