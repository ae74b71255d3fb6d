"""A grammar whose masks are slow delays only its own requests."""

import threading

import pytest

from hotshoe import StructuredOutputs
from hotshoe.engine import constraints, slow_grammars
from hotshoe_cpu.device import CpuDevice
from tests.engine.harness import numbers, open_engine, request, run, tokens

PLAIN = request(99, b"plain", max_tokens=30, ignore_eos=True, seed=1)
# The work of one mask grows with the cube of the reply's length.
AMBIGUOUS = "start: x\nx: x x x x | x x x | x x | /[a-m]/ | /[n-z]/"


def constrained(request_id, lark, **params):
    structured = StructuredOutputs(grammar=lark)
    prompt = b"abcabcabcabcabcabcabcabc"
    return request(request_id, prompt, structured_outputs=structured, ignore_eos=True, **params)


@pytest.fixture(scope="module", params=[False, True], ids=["in turn", "overlapped"])
def engine(tiny_model, request):
    options = {"kv_cache_memory": 2**22, "threads": 1}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(CpuDevice, "asynchronous", request.param)
        opened = open_engine(tiny_model, **options)
    with opened as engine:
        engine.device.asynchronous = request.param
        yield engine


@pytest.fixture
def turns(monkeypatch):
    """Masks that are computed apart from the steps wait until `may_end` is set."""
    time_mask, begun, may_end = slow_grammars.time_mask, threading.Event(), threading.Event()

    def waiting(*given):
        begun.set()
        may_end.wait(60)
        time_mask(*given)

    monkeypatch.setattr(slow_grammars, "time_mask", waiting)
    yield begun, may_end
    may_end.set()


def test_others_go_on_beside_an_ambiguous_grammar(engine, turns, monkeypatch):
    begun, may_end = turns
    engine.add_request(constrained(0, AMBIGUOUS, seed=0, max_tokens=400))
    while not begun.is_set():
        assert not any(output.finish_reason for output in engine.step())
    # Or a garbage collection could make the quick grammar seem slow.
    monkeypatch.setattr(slow_grammars, "SLOW_SECONDS", 60)
    engine.add_request(PLAIN)
    engine.add_request(constrained(1, "start: /[a-z]{30}/", max_tokens=30))
    done = set()
    while len(done) < 2:
        outputs = engine.step()
        assert all(output.request_id for output in outputs)
        done |= {output.request_id for output in outputs if output.finish_reason == "length"}
    engine.abort(0)
    may_end.set()
    assert not run(engine, [])


def test_sitting_out_changes_no_reply(tiny_model, engine, monkeypatch):
    requests = [
        PLAIN,
        constrained(0, "start: /[a-z]{80}/", n=3, seed=0, max_tokens=90),
        constrained(1, "start: /(abc){12}/", seed=1, max_tokens=50),
        constrained(2, 'start: "a" start "b" | "c"', n=2, seed=2, max_tokens=40),
    ]
    expected = run(engine, requests)
    monkeypatch.setattr(constraints, "SLOW_SECONDS", -1)
    monkeypatch.setattr(slow_grammars, "SLOW_SECONDS", -1)
    monkeypatch.setattr(slow_grammars, "_TURN_SECONDS", 0)
    monkeypatch.setattr(CpuDevice, "asynchronous", engine.device.asynchronous)
    memory = 4 * engine.model.capacity.block_bytes
    with open_engine(tiny_model, kv_cache_memory=memory, threads=1) as cramped:
        assert numbers(run(cramped, requests)) == numbers(expected)
        assert cramped.stats().num_preemptions


def test_a_mask_past_the_limit_fails_only_its_request(engine, monkeypatch):
    monkeypatch.setattr(constraints, "MAX_MASK_SECONDS", 0.01)
    outputs = run(engine, [constrained(0, AMBIGUOUS, seed=0, max_tokens=400), PLAIN])
    assert "mask took over 0.01 s" in outputs[0, 0][-1].error
    assert len(tokens(outputs[PLAIN.request_id, 0])) == 30
