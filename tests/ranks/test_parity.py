"""Real processes, over gloo, against one rank."""

import os
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

from hotshoe import testing
from hotshoe.engine.ranks.cores import share_of_cpus
from hotshoe.errors import CheckpointError
from tests.engine.harness import numbers, open_engine, request, run
from tests.lora.helpers import adapted, adapter_for
from tests.plugins.installing import install_plugin
from tests.ranks.helpers import (
    GREEDY,
    SMALL,
    assert_alike,
    prompts,
    scored_requests,
    sizes,
    workers_of,
)

TP, PP, BOTH = (2, 1), (1, 2), (2, 2)


def compare(model, layout, requests, tolerance=2e-4, **options):
    with open_engine(model, **SMALL | options) as engine:
        expected = run(engine, requests)
    with open_engine(model, **SMALL | options | sizes(*layout)) as engine:
        workers = workers_of()
        # Stages alone add nothing up in another order.
        exact = layout == PP and engine.host.batch_invariant
        assert_alike(run(engine, requests), expected, 0 if exact else tolerance)
    assert len(workers) == layout[0] * layout[1] - 1 and not any(w.is_running() for w in workers)


@pytest.mark.parametrize("layout", [TP, PP, BOTH], ids=str)
def test_a_dense_model_with_and_without_adapters(tiny_model, tmp_path, layout):
    # Two adapters take turns at one slot.
    folders = [adapter_for(tiny_model, tmp_path / str(seed), seed=seed) for seed in range(2)]
    scored = {"max_tokens": 4, "logprobs": 0, "prompt_logprobs": 0}
    others = [adapted(folder, 10 + at, prompts()[2], **scored) for at, folder in enumerate(folders)]
    compare(tiny_model, layout, scored_requests() + others, max_loras=1, max_lora_rank=16)


def test_experts(tmp_path):
    compare(testing.tiny_model(tmp_path, "qwen3_moe"), BOTH, scored_requests())


def test_a_quantized_model(tmp_path):
    shape = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4}
    model = testing.tiny_llama(tmp_path, **shape)
    # The tuned kernels round activations to 255 levels. A sum in another order can move one to
    # the next level, and a tolerance wide enough for that would hide a wrongly rounded weight.
    exact = dict.fromkeys(["linear", "embedding"], "reference")
    compare(model, BOTH, scored_requests(), quantization="int4", force=exact)


def test_three_ranks_give_the_same_bits_in_any_batch(tiny_model):
    repeating = request(9, b"abcabcabcabcabcab", max_tokens=12, temperature=0, logprobs=0)
    requests = [*scored_requests(), repeating]
    with open_engine(tiny_model, **SMALL) as engine:
        expected = run(engine, requests)
    with open_engine(tiny_model, **SMALL | sizes(3, 1)) as engine:
        together = run(engine, requests)
        alone = {key: value for each in requests for key, value in run(engine, [each]).items()}
    assert numbers(alone) == numbers(together)
    assert_alike(together, expected)


def test_a_window_in_the_last_stage_frees_nothing_that_the_first_still_reads(tmp_path):
    kinds = {"layer_types": ["full_attention", "sliding_attention"], "sliding_window": 5}
    compare(testing.tiny_model(tmp_path, "gemma2", **kinds), PP, scored_requests())


def test_a_device_that_queues_its_work(tiny_model, tmp_path, monkeypatch):
    """Tokens are carried between steps, recordings come in sizes, and KV must be committed."""
    source = Path(__file__).parents[1].joinpath("plugins/queued_device.py").read_text()
    install_plugin(tmp_path, "queued", f"{source}\nQueuedDevice.collective_backend = 'gloo'")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    unscored = [request(10 + at, p, max_tokens=9, **GREEDY) for at, p in enumerate(prompts())]
    compare(tiny_model, PP, scored_requests() + unscored, device="queued")


@pytest.fixture(scope="class")
def pipeline(tiny_model):
    with open_engine(tiny_model, max_loras=1, **SMALL | sizes(*PP)) as engine:
        yield engine


class TestAPipeline:
    def test_the_first_stage_is_told_of_every_part_before_the_last_begins(self, pipeline):
        runner, events = pipeline.model.runner, []
        announce, launch = pipeline.team.channel.announce, runner.launch
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(runner, "launch", lambda part: (events.append("part"), launch(part)))
            channel = pipeline.team.channel
            patch.setattr(channel, "announce", lambda m: (events.append(m), announce(m)))
            run(pipeline, [request(0, range(40), max_tokens=1)])
        step = events[events.index("part") - 1]
        assert len(step.batches) == events.count("part") == 2

    def test_an_adapter_that_is_wrong_for_another_stage_is_refused(self, pipeline, tmp_path):
        adapter_for(Path(pipeline.config.model), tmp_path)
        rewrite = load_file(path := tmp_path / "adapter_model.safetensors")
        name = next(name for name in rewrite if "layers.0." in name and "lora_B" in name)
        save_file(rewrite | {name: rewrite[name][:-1].clone()}, path)
        with pytest.raises(CheckpointError, match=r"layers\.0\..* is for a layer of shape"):
            pipeline.load_adapter(adapted(tmp_path, 0).adapter).result()
        assert run(pipeline, [request(0, [1], max_tokens=2, **GREEDY)])[0, 0][-1].token_ids

    @pytest.mark.skipif(not share_of_cpus(0, 2), reason="needs two cores, on Linux")
    def test_ranks_keep_to_their_cores_and_the_caller_gets_its_own_back(self, pipeline):
        before = os.sched_getaffinity(0)
        with pipeline.team.working():
            own = os.sched_getaffinity(0)
        theirs = set(*(worker.cpu_affinity() for worker in workers_of()))
        assert own.isdisjoint(theirs) and own | theirs == before == os.sched_getaffinity(0)
