"""What a vision model costs: text against Qwen2, and its tower against transformers'.

The weights are random, in bfloat16, at the widths of Qwen2-VL-2B and of Qwen2.5-VL's tower. There
are only a few of the layers: 4 of the 28 for text, and 8 of the tower's 32.
"""

import json
import random
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Annotated, Any

import torch
import transformers
import typer
from safetensors.torch import save_file
from transformers.models.qwen2_5_vl.modeling_qwen2_5_vl import (
    Qwen2_5_VisionTransformerPretrainedModel,
)
from transformers.models.qwen2_vl.modeling_qwen2_vl import Qwen2VisionTransformerPretrainedModel

from benchmarks.command import run
from benchmarks.families import Released, Runner, cost_of
from hotshoe.bench.report import number, percent
from hotshoe.config import EngineConfig
from hotshoe.engine import Engine
from hotshoe.engine.queue import WaitingQueue
from hotshoe.engine.sequence import Sequence
from hotshoe.messages import EngineRequest, Image
from hotshoe.params import SamplingParams
from hotshoe.testing import tiny_model

TARGET = 0.95
_TEXT = Released("qwen2", (28, 151936, 1536, 8960, 12, 2)).config()
_TOWERS: dict[str, dict[str, Any]] = {
    "qwen2_vl": {"depth": 8, "hidden_size": 1536},
    "qwen2_5_vl": {
        "depth": 8,
        "hidden_size": 1280,
        "out_hidden_size": 1536,
        "fullatt_block_indexes": [7],
    },
}
_CLASSES: dict[str, Any] = {
    "qwen2_vl": Qwen2VisionTransformerPretrainedModel,
    "qwen2_5_vl": Qwen2_5_VisionTransformerPretrainedModel,
}
_TOKEN_SIDE, _PATCH_VALUES = 28, 1176


def add_tower(text: Path, folder: Path, family: str) -> Any:
    """Write the text model in `text` as one that sees. Returns transformers' tower."""
    folder.mkdir()
    for file in text.glob("token*"):
        (folder / file.name).symlink_to(file)
    (folder / "text.safetensors").symlink_to(text / "model.safetensors")
    config = json.loads((text / "config.json").read_text())
    config |= {"model_type": family, "vision_config": _TOWERS[family]}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "preprocessor_config.json").write_text('{"patch_size": 14}')
    own = transformers.AutoConfig.for_model(family, vision_config=_TOWERS[family]).vision_config
    tower = _CLASSES[family]._from_config(own, dtype=torch.bfloat16).eval()
    tensors = {f"visual.{name}": tensor for name, tensor in tower.state_dict().items()}
    save_file(tensors, folder / "tower.safetensors")
    return tower


def encoding_seconds(engine: Engine, side: int) -> list[float]:
    """Of each slice of the tower's work, between which other requests take a step."""
    pixels = random.randbytes(3 * (side * _TOKEN_SIDE) ** 2)
    image = Image(0, side, side, pixels, pixels[:32])
    request = EngineRequest(0, [0] * (side**2 + 1), SamplingParams(), images=(image,))
    waiting = WaitingQueue()
    waiting.add(Sequence(request, 0, 0, engine.info))
    gallery = engine.model.gallery
    assert gallery
    times, before = [], gallery.num_encoded
    while gallery.num_encoded == before:
        times.append(seconds(gallery.advance, [], waiting))
    return times


def seconds(work: Callable[..., object], *arguments: object) -> float:
    start = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - start


def main(
    side: Annotated[int, typer.Option(min=1, max=31, help="The image's, in tokens.")] = 16,
    rounds: Annotated[int, typer.Option(min=1, help="The best one counts.")] = 3,
    threads: int | None = None,
) -> None:
    """Print a Markdown table. The exit status is 1 if text is below 95% of Qwen2's speed."""
    slow = []
    print(
        "| Model | Text prefill, of Qwen2's | Text decode, of Qwen2's | Patches/s | transformers' "
        f"| Longest slice, ms | A step of 512 tokens, ms |\n|---|{'--:|' * 6}"
    )
    with ExitStack() as stack, torch.inference_mode():
        root = Path(stack.enter_context(tempfile.TemporaryDirectory()))

        def load(folder: Path) -> Runner:
            config = EngineConfig(
                model=str(folder),
                device="cpu",
                threads=threads,
                kv_cache_memory=1 << 28,
                enable_prefix_caching=False,
            )
            return Runner(stack.enter_context(closing(Engine(config))), cost_of(_TEXT))

        text = tiny_model(root / "text", "qwen2", dtype=torch.bfloat16, **_TEXT)
        plain, num_patches = load(text), 4 * side**2
        inputs = torch.randn(num_patches, _PATCH_VALUES), torch.tensor([[1, 2 * side, 2 * side]])
        for family in _TOWERS:
            tower = add_tower(text, root / family, family)
            runner, ours, theirs = load(root / family), [], []
            plain.restart()
            # By turns, so that a change in the machine's speed reaches both.
            for _ in range(rounds):
                runner.measure()
                plain.measure()
                ours.append(encoding_seconds(runner.engine, side))
                theirs.append(seconds(tower, *inputs))
            ratios = [own / base for own, base in zip(runner.rates, plain.rates, strict=True)]
            best = min(ours, key=sum)
            rates = num_patches / sum(best), num_patches / min(theirs)
            times = 1000 * max(best), 1000 * 512 / runner.rates[0]
            cells = [family, *map(percent, ratios), *map(number, rates + times)]
            print(f"| {' | '.join(cells)} |", flush=True)
            slow += [family] if min(ratios) < TARGET else []
    if slow:
        sys.exit(f"text is below {TARGET:.0%} of Qwen2's speed: {', '.join(slow)}")


if __name__ == "__main__":
    run(main)
