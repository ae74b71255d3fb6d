"""Images under chunks, prefix hits, preemption and overlap. On the CPU none changes a bit."""

import random
from contextlib import closing

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hotshoe.config import EngineConfig
from hotshoe.engine import Engine
from hotshoe.engine.vision import gallery
from hotshoe.frontend import Frontend
from hotshoe.host import Host, Plugins
from hotshoe.messages import EngineRequest
from hotshoe.params import SamplingParams
from hotshoe.testing import tiny_model
from hotshoe_cpu.device import CpuDevice
from tests.engine.harness import numbers, open_engine, request, run, tokens
from tests.plugins import queued_device, sealed_device
from tests.triton_kernels.conftest import interpret  # noqa: F401
from tests.triton_kernels.extent import EVERYTHING
from tests.triton_kernels.interpreted import generate
from tests.vision.models import FAMILIES, noise, part, text, user

PARTS = [part(noise(*size, seed)) for seed, size in enumerate([(70, 50), (70, 50), (30, 110)])]
GREEDY = {"temperature": 0, "max_tokens": 4, "logprobs": 1, "ignore_eos": True}


@pytest.fixture(scope="module")
def alone(folder):
    with open_engine(folder, threads=1, enable_prefix_caching=False) as engine:
        yield engine


@pytest.fixture(scope="module")
def ask(alone):
    frontend = Frontend(alone.info)

    def ask(request_id, *parts, salt=None, group=None, **params):
        job = frontend.chat_job(user(*parts), SamplingParams(**GREEDY | params))
        return EngineRequest(request_id, job.token_ids, job.params, salt, group, images=job.images)

    return ask


def each_alone(engine, requests):
    return {key: value for r in requests for key, value in numbers(run(engine, [r])).items()}


@settings(max_examples=12, deadline=None, derandomize=True, database=None)
@given(
    seed=st.integers(0, 2**32),
    chunk=st.integers(5, 90),
    num_blocks=st.sampled_from([6, 8, 200]),
    overlap=st.booleans(),
    kept_tokens=st.sampled_from([1, 2**14]),
    steps_between=st.integers(0, 4),
)
def test_scheduling_changes_no_bit(
    folder, alone, ask, seed, chunk, num_blocks, overlap, kept_tokens, steps_between
):
    rng = random.Random(seed)
    requests = [
        ask(
            request_id,
            *rng.choices([*PARTS, text("Look at this one: ")], k=rng.randint(1, 3)),
            group=rng.choice([0, None]),
            n=rng.choice([1, 3]),
            seed=request_id,
            temperature=1,
            max_tokens=rng.choice([1, 40]),
            prompt_logprobs=rng.choice([None] * 5 + [1]),
        )
        for request_id in range(5)
    ]
    expected = each_alone(alone, requests)
    size = num_blocks * alone.model.capacity.block_bytes
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(CpuDevice, "asynchronous", overlap)
        patch.setattr(gallery, "_RECENT_TOKENS", kept_tokens)
        patch.setattr(gallery, "_TOKENS_AHEAD", kept_tokens)
        with open_engine(
            folder, threads=1, max_num_batched_tokens=chunk, kv_cache_memory=size
        ) as engine:
            assert numbers(run(engine, requests, steps_between)) == expected


def test_a_preempted_sequence_encodes_its_image_again(folder, alone, ask, monkeypatch):
    monkeypatch.setattr(gallery, "_RECENT_TOKENS", 0)
    requests = [ask(index, image, max_tokens=70) for index, image in enumerate(PARTS[:2])]
    size = 5 * alone.model.capacity.block_bytes
    with open_engine(folder, threads=1, kv_cache_memory=size) as engine:
        assert numbers(run(engine, requests)) == each_alone(alone, requests)
        assert engine.stats().num_preemptions and engine.model.gallery.num_encoded == 3


def test_two_images_of_one_size_never_share_a_prefix(folder, alone, ask, monkeypatch):
    monkeypatch.setattr(gallery, "_RECENT_TOKENS", 0)
    lead, tail = text("x" * 40), text("y" * 40)
    first, second = (ask(0, lead, image, tail) for image in PARTS[:2])
    nearly = noise(70, 50)
    nearly.putpixel((69, 49), (0, 0, 0))
    # The same pixels and the same number of tokens, in another shape.
    turned = msgspec.structs.replace(first, images=ask(0, lead, part(_reshaped()), tail).images)
    no_image = msgspec.structs.replace(first, images=())
    others = [second, ask(0, lead, part(nearly), tail), turned, no_image]
    with open_engine(folder, threads=1) as engine:
        run(engine, [first])
        for other in others:
            assert other.prompt_token_ids == first.prompt_token_ids
            outputs = run(engine, [other])
            assert outputs[0, 0][0].num_cached_tokens == 32 < first.images[0].start
            assert numbers(outputs) == each_alone(alone, [other]) != each_alone(alone, [first])
        before = engine.model.gallery.num_encoded
        assert run(engine, [first])[0, 0][0].num_cached_tokens > first.images[0].end
        assert engine.model.gallery.num_encoded == before


def _reshaped():
    image = noise(50, 70)
    assert image.tobytes() == noise(70, 50).tobytes()
    return image


def test_an_image_is_encoded_once_for_each_salt(folder, ask):
    with open_engine(folder, threads=1) as engine:
        run(engine, [ask(0, PARTS[0], n=4), ask(1, text("Another start"), PARTS[0], PARTS[0])])
        assert engine.model.gallery.num_encoded == 1
        run(engine, [ask(2, PARTS[0], salt="mine")])
        assert engine.model.gallery.num_encoded == 2


def test_others_decode_while_an_image_is_encoded_and_an_abort_ends_it(folder, alone, ask):
    with open_engine(folder, threads=1, max_num_batched_tokens=16) as engine:
        engine.add_request(request(0, b"Hello", max_tokens=100, ignore_eos=True))
        engine.add_request(ask(1, PARTS[0]))
        for _ in range(6):
            assert [output.request_id for output in engine.step()] == [0]
        engine.abort(1)
        engine.abort(0)
        later = [ask(2, PARTS[1])]
        assert numbers(run(engine, later)) == each_alone(alone, later)
        assert engine.model.gallery.num_encoded == 1


def test_a_small_image_passes_a_large_one_and_changes_no_bit(folder, alone, ask):
    large, small = ask(0, part(noise(140, 140, 7))), ask(1, part(noise(40, 40, 8)))
    with open_engine(folder, threads=1, max_num_batched_tokens=16) as engine:
        engine.add_request(large)
        engine.step()
        outputs = run(engine, [small])
        assert engine.model.gallery.num_encoded == 2
    assert list(outputs) == [(1, 0), (0, 0)]
    assert numbers(outputs) == each_alone(alone, [large, small])


def test_text_replays_the_calls_that_qwen2_does(folder, tmp_path):
    def calls(model):
        with open_engine(model, threads=1, force={"rotary": "reference"}) as engine:
            replay = engine.model.runner.replay
            return replay.breaks, [len(getattr(s.args[0], "_phases", ())) for s in replay.segments]

    breaks, num_calls = calls(folder)
    assert (breaks, num_calls) == calls(tiny_model(tmp_path, "qwen2"))
    assert len(breaks) == 2 and sum(num_calls) > 20


@pytest.mark.parametrize("plugin", [queued_device, sealed_device])
def test_devices_that_queue_their_work_or_hide_their_memory(folder, alone, ask, plugin):
    kind = plugin.__name__.rpartition(".")[2].removesuffix("_device")
    plugins = Plugins.discover()
    plugins.add(kind, lambda: plugin)
    requests = [ask(0, PARTS[0], text("and"), PARTS[2]), ask(1, text("Hello"))]
    config = EngineConfig(
        model=str(folder), device=kind, max_num_batched_tokens=48, kv_cache_memory=2**20
    )
    with closing(Engine(config, Host(plugins))) as engine:
        assert_close(run(engine, requests), run(alone, requests))


@pytest.mark.skipif(not EVERYTHING, reason="Triton's interpreter is slow")
@pytest.mark.parametrize("family", FAMILIES)
def test_the_triton_kernels(checkpoints, family, ask, interpret):  # noqa: F811
    requests = [ask(0, text("A"), part(noise(40, 20)), max_tokens=2), ask(1, text("B"))]
    options = {"dtype": "float32", "max_num_batched_tokens": 20, "kv_cache_memory": 2**20}
    model = str(checkpoints[family][0])
    found, choices = interpret(generate, requests, True, model=model, **options)
    assert {plugin for need, plugin in choices if need in ("attention", "rotary", "linear")} == {
        "triton"
    }
    with open_engine(model, threads=1, **options) as engine:
        assert_close(found, run(engine, requests))


def assert_close(found, expected):
    for key, outputs in expected.items():
        assert tokens(found[key]) == tokens(outputs)
        scores = [[o.logprobs[0].logprob for o in each] for each in (found[key], outputs)]
        assert scores[0] == pytest.approx(scores[1], abs=1e-3)


def test_guesses_after_an_image_get_its_lagging_positions(alone, ask):
    params = {"max_tokens": 40, "logit_bias": {65: 100}}
    expected = numbers(run(alone, [ask(0, PARTS[0], **params)]))
    before = alone.stats().num_right_guesses
    assert numbers(run(alone, [ask(0, PARTS[0], ignore_eos=False, **params)])) == expected
    assert alone.stats().num_right_guesses > before + 20
