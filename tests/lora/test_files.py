"""Adapters as people really save them, and damaged ones."""

import json
from types import SimpleNamespace

import huggingface_hub
import pytest
import torch
from safetensors.torch import load, save

from hotshoe import CheckpointError, ConfigError, LoRARequest
from hotshoe.adapters.modules import find_modules, with_room_for
from hotshoe.config import EngineConfig
from tests.checkpoint.editing import edit_json
from tests.lora.helpers import SCORED, adapter_for, lora, reported

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
QUERY = "base_model.model.model.layers.0.self_attn.q_proj"


def tensors(change):
    def edit(folder):
        (folder / WEIGHTS).write_bytes(save(change(load((folder / WEIGHTS).read_bytes()))))

    return edit


def renamed(old, new):
    return tensors(lambda all: {name.replace(old, new): t for name, t in all.items()})


def with_a(matrix):
    return tensors(lambda all: all | {f"{QUERY}.lora_A.weight": matrix})


def settings(**changes):
    return lambda folder: edit_json(folder / CONFIG, **changes)


def written(name, text):
    return lambda folder: (folder / name).write_text(text)


def pickled_object(folder):
    (folder / WEIGHTS).unlink()
    torch.save({"a": folder}, folder / "adapter_model.bin")


DAMAGE = {
    "layers.7.* matches none of the layers": renamed("layers.1", "layers.7"),
    "experts.0.* matches none of the layers": renamed("1.mlp", "1.mlp.experts.0"),
    r"none of target_modules .*\['wq'\]": settings(target_modules=["wq"]),
    "down_proj, which none of target_modules": settings(target_modules=["q_proj"]),
    "lm_head.weight differs from the model's own": tensors(
        lambda all: all | {"base_model.model.lm_head.weight": torch.ones(7, 120)}
    ),
    "holds no weights": tensors(lambda all: {}),
    "needs a lora_A and a lora_B": tensors(lambda all: dict(sorted(all.items())[1:])),
    r"\[120, 64\], and the model's is \[120, 120\]": with_a(torch.ones(16, 64)),
    "q_proj has values that are not finite": with_a(torch.full((16, 120), torch.nan)),
    "gives it rank 8": settings(r=8),
    "rank is 65, and max_lora_rank is 64": settings(rank_pattern={"q_proj": 65}),
    "peft_type='IA3'": settings(peft_type="IA3"),
    "use_new_variant": settings(use_new_variant=True),
    r"invalid \(Expected `int` >= 1": settings(r=0),
    r"invalid \(missing \)": settings(alpha_pattern={"(": 1}),
    "repetition number is too large": settings(target_modules="a{99999999999999999999}"),
    f"{CONFIG} is invalid": written(CONFIG, "{"),
    f"': {WEIGHTS} is a Git LFS pointer": written(WEIGHTS, "version https://git-lfs.github.com"),
    f"': {WEIGHTS} is": written(WEIGHTS, ""),
    f"has no {CONFIG}": lambda folder: (folder / CONFIG).unlink(),
    "could run its code": pickled_object,
}


@pytest.mark.parametrize("message", DAMAGE)
def test_damage_is_named(llm, tiny_model, tmp_path, message):
    DAMAGE[message](adapter_for(tiny_model, tmp_path))
    with pytest.raises(CheckpointError, match=message):
        llm.generate("Hi", lora_request=lora(tmp_path))


@pytest.mark.parametrize(
    "changes", [{"target_modules": "(.*)*(.*)*x"}, {"alpha_pattern": {"(.*)*(.*)*x": 1}}]
)
def test_a_pattern_that_never_ends_is_refused(llm, tiny_model, tmp_path, monkeypatch, changes):
    monkeypatch.setattr("hotshoe.adapters.patterns._MAX_SECONDS", 0.1)
    settings(**changes)(adapter_for(tiny_model, tmp_path))
    with pytest.raises(CheckpointError, match="over the limit"):
        llm.generate("Hi", lora_request=lora(tmp_path))


def test_a_config_saved_on_windows_gives_the_same_result(llm, tiny_model, adapters, tmp_path):
    path = adapter_for(tiny_model, tmp_path) / CONFIG
    text = json.dumps(json.loads(path.read_text()), indent=1).replace("\n", "\r\n")
    path.write_bytes(f"{text}\r\n\r\n".encode("utf-8-sig"))
    first, second = llm.generate(
        ["Hi"] * 2, SCORED, lora_request=[lora(tmp_path), lora(adapters[0])]
    )
    assert reported(first) == reported(second)


def test_a_hub_name_is_fetched_once(llm, adapters, monkeypatch):
    files, asked = [SimpleNamespace(rfilename=name) for name in (CONFIG, WEIGHTS, "big.pt")], []

    def download(repository, name, **_):
        asked.append(f"{repository}/{name}")
        return adapters[0] / name

    info = SimpleNamespace(siblings=files, sha="a")
    monkeypatch.setattr(huggingface_hub, "model_info", lambda *_, **__: info)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    requests = [LoRARequest("hub", 1, "acme/sql"), lora(adapters[0])]
    for _ in range(2):
        first, second = llm.generate(["Hi"] * 2, SCORED, lora_request=requests)
        assert reported(first) == reported(second)
    assert asked == [f"acme/sql/{CONFIG}", f"acme/sql/{WEIGHTS}"]


def test_modules_size_the_slots(adapters):
    given = [f"a={adapters[0]}", json.dumps({"name": "b", "path": str(adapters[1])})]
    found, config = find_modules(given, ["base"], None), EngineConfig(model="base")
    sized = [with_room_for(config, found, more) for more in (False, True)]
    assert [(each.max_loras, each.max_lora_rank) for each in sized] == [(2, 16), (8, 64)]
    for wrong in ([given[0]] * 2, [f"base={adapters[0]}"], [str(adapters[0])], ["{"]):
        with pytest.raises(ConfigError, match="--lora-modules"):
            find_modules(wrong, ["base"], None)
