"""Scheduling, the prefix cache and how sequences end."""

import logging

import pytest

from hotshoe.errors import ConfigError
from hotshoe.testing import tiny_llama
from hotshoe.testing import tiny_model as write_tiny_model
from tests.engine.harness import numbers, open_engine, request, run, tokens

EOS = 258
PROMPT = [(7 * i) % 256 for i in range(100)]
GREEDY = {"temperature": 0, "ignore_eos": True, "logprobs": 0}


@pytest.fixture
def engine(tiny_model):
    with open_engine(tiny_model, max_num_batched_tokens=64) as engine:
        yield engine


def cached(engine, prompt, cache_salt=None):
    outputs = run(engine, [request(0, prompt, cache_salt, max_tokens=1)])
    return outputs[0, 0][0].num_cached_tokens


def test_only_whole_blocks_before_the_last_token_are_reused(engine):
    assert cached(engine, PROMPT) == 0
    assert cached(engine, PROMPT) == 96
    assert cached(engine, PROMPT[:96]) == 64
    assert cached(engine, [*PROMPT[:70], 1, 2, 3]) == 64
    assert cached(engine, [1, *PROMPT[1:]]) == 0


def test_salts_keep_prefixes_apart(engine):
    assert [cached(engine, PROMPT, salt) for salt in (None, "None", "", "a", "a")] == [0] * 4 + [96]


def test_the_least_recently_used_prefix_is_evicted_from_its_end(tiny_model, engine):
    size = 8 * engine.model.capacity.block_bytes
    with open_engine(tiny_model, kv_cache_memory=size) as small:
        old, recent, new = ([first, *PROMPT] for first in range(3))
        for prompt in old, recent, new[:90]:
            assert cached(small, prompt) == 0
        assert cached(small, recent) == 96
        assert cached(small, old) == 64


def test_choices_share_their_prompt(engine):
    outputs = run(engine, [request(0, PROMPT, n=3, max_tokens=4)])
    assert [outputs[0, choice][0].num_cached_tokens for choice in range(3)] == [0, 96, 96]


def test_a_long_prompt_does_not_pause_a_running_sequence(engine):
    engine.add_request(request(0, [1], max_tokens=50, **GREEDY))
    engine.step()
    engine.add_request(request(1, PROMPT * 4, max_tokens=1))
    steps = [[output.request_id for output in engine.step()] for _ in range(7)]
    assert steps == [[0]] * 6 + [[0, 1]]


def test_abort_frees_blocks_and_leaves_others_alone(engine):
    kept = request(0, PROMPT, max_tokens=9, **GREEDY)
    expected = numbers(run(engine, [kept]))
    for request_id in 1, 2:
        engine.add_request(request(request_id, PROMPT[::-1] * 2, n=2))
    assert engine.step() == []
    engine.abort(1, 0)
    engine.abort(1, 0)
    assert engine.stats().num_waiting == 3
    for request_id in 1, 2, 99:
        engine.abort(request_id)
    assert not engine.has_work
    assert numbers(run(engine, [kept])) == expected


def test_an_interrupted_step_leaves_no_unwritten_block_in_the_cache(
    tiny_model, engine, monkeypatch
):
    wanted = request(0, PROMPT, max_tokens=5, **GREEDY)
    with open_engine(tiny_model) as other:
        expected = numbers(run(other, [wanted]))

    def interrupt(chunks, carry):
        raise KeyboardInterrupt

    engine.add_request(wanted)
    with monkeypatch.context() as patch:
        patch.setattr(engine.model.runner, "run", interrupt)
        with pytest.raises(KeyboardInterrupt):
            engine.step()
    engine.abort(0)
    assert numbers(run(engine, [wanted])) == expected


@pytest.mark.parametrize(
    ("params", "expected", "reason"),
    [
        ({}, [EOS], "stop"),
        ({"ignore_eos": True}, [EOS] * 4, "length"),
        ({"min_tokens": 2}, [5, 5, EOS], "stop"),
        ({"ignore_eos": True, "stop_token_ids": [EOS]}, [EOS], "stop"),
        ({"max_tokens": 0}, [], "length"),
    ],
)
def test_how_a_sequence_ends(engine, params, expected, reason):
    params = {"max_tokens": 4, "temperature": 0, "logit_bias": {EOS: 100, 5: 50}} | params
    outputs = run(engine, [request(0, PROMPT, **params)])[0, 0]
    assert (tokens(outputs), outputs[-1].finish_reason) == (expected, reason)


def test_generation_stops_at_the_end_of_the_context(tiny_model):
    with open_engine(tiny_model, max_model_len=105) as engine:
        outputs = run(engine, [request(0, PROMPT, max_tokens=None, **GREEDY)])[0, 0]
    assert (len(tokens(outputs)), outputs[-1].finish_reason) == (5, "length")


def test_a_sequence_with_no_possible_token_fails_alone(engine):
    doomed = request(0, PROMPT, min_tokens=1)
    doomed.params.stop_token_ids = list(range(320))
    outputs = run(engine, [doomed, request(1, PROMPT, max_tokens=3, **GREEDY)])
    assert [output.finish_reason for output in outputs[0, 0]] == ["error"]
    assert outputs[0, 0][0].dead_end
    assert len(tokens(outputs[1, 0])) == 3


def test_the_engines_seed_makes_unseeded_requests_repeatable(tiny_model):
    def sample(seed):
        with open_engine(tiny_model, seed=seed) as engine:
            outputs = run(engine, [request(each, [1], ignore_eos=True) for each in range(2)])
        return [tokens(each) for each in outputs.values()]

    first, second = sample(3)
    assert first != second
    assert sample(3) == [first, second] != sample(4)


def test_a_small_cache_shortens_the_default_context_but_not_a_requested_one(
    tiny_model, engine, caplog
):
    size = 4 * engine.model.capacity.block_bytes
    with caplog.at_level(logging.WARNING), open_engine(tiny_model, kv_cache_memory=size) as small:
        assert small.info.max_model_len == 128
    assert "limited" in caplog.text
    with pytest.raises(ConfigError, match="lower max_model_len, or raise kv_cache_memory"):
        open_engine(tiny_model, kv_cache_memory=size, max_model_len=129)
    with pytest.raises(ConfigError, match="is free"):
        open_engine(tiny_model, kv_cache_memory=1 << 50)
    with pytest.raises(ConfigError, match="knows only 512"):
        open_engine(tiny_model, max_model_len=513)


def test_choices_share_the_scoring_of_their_prompt(engine):
    def score(n, salt):
        before = engine.stats().num_steps
        outputs = run(engine, [request(0, PROMPT * 4, salt, n=n, max_tokens=1, prompt_logprobs=1)])
        return engine.stats().num_steps - before, [o[0].prompt_logprobs for o in outputs.values()]

    steps_for_one, (expected,) = score(1, "a")
    steps, scores = score(8, "b")
    assert scores == [expected] * 8
    assert len(expected) == 399
    assert steps <= steps_for_one + 2


def test_a_recommended_setting_that_is_not_valid_does_not_refuse_requests(tmp_path, caplog):
    folder = tiny_llama(tmp_path)
    settings = '{"top_k": 50.0, "top_p": 7, "temperature": 0.6, "min_p": null}'
    (folder / "generation_config.json").write_text(settings)
    with open_engine(folder) as engine:
        assert repr(engine.info.sampling_defaults) == repr({"top_k": 50, "temperature": 0.6})
    assert "top_p is not used" in caplog.text


@pytest.mark.parametrize("plugin", ["cpu", "reference"])
def test_quantized_weights_on_the_reference_get_a_warning(tiny_model, plugin, caplog):
    with open_engine(tiny_model, quantization="INT8", force={"linear": plugin}):
        assert ("very slowly" in caplog.text) == (plugin == "reference")


@pytest.mark.parametrize("force", [{}, {"attention": "reference"}], ids=str)
def test_blocks_that_leave_a_sliding_window_are_freed(tmp_path, force, monkeypatch):
    model = write_tiny_model(tmp_path, "mistral", sliding_window=40, max_position_embeddings=512)
    requests = [request(each, [each, *PROMPT], max_tokens=200, **GREEDY) for each in range(3)]
    with open_engine(model, force=force, threads=1) as engine:
        capacity = engine.model.capacity
        monkeypatch.setattr(engine.model.blocks, "_window", None)
        expected = numbers(run(engine, requests))
    # Room for one whole sequence, or for three windows and so for reusing what they let go.
    with open_engine(
        model,
        force=force,
        threads=1,
        kv_cache_memory=capacity.block_bytes * (384 // capacity.block_size),
        max_model_len=384,
    ) as engine:
        assert numbers(run(engine, requests)) == expected
        assert engine.stats().num_preemptions == 0
