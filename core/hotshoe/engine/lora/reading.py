"""From an adapter's files to its matrices."""

import os
import re
import shutil
from collections import defaultdict
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from torch import Tensor

from hotshoe.adapters.files import content_digest
from hotshoe.adapters.settings import CONFIG_FILE, MERGE_ADVICE, Settings, read_settings
from hotshoe.checkpoint.accounting import CountedWeights
from hotshoe.checkpoint.tensor_files import load_tensors
from hotshoe.errors import CheckpointError
from hotshoe.messages import Adapter

_MATRIX = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_([AB])\.weight")
_COPY = re.compile(r"(?:base_model\.model\.)?(.+?)(?:\.base_layer)?\.weight")
"""PEFT saves the head and the embeddings whole, if either is a target or was resized."""


class Update(NamedTuple):
    """What an adapter adds to one module's weight: `scale * b @ a`."""

    a: Tensor
    b: Tensor
    scale: float


def read_updates(adapter: Adapter, base: CountedWeights) -> dict[str, Update]:
    """By module."""
    # Tensors are mapped from a private copy, which a trainer cannot change after the check.
    with TemporaryDirectory(prefix="hotshoe-") as folder:
        copies = [Path(folder, name) for name in adapter.files]
        sources = [Path(os.fsdecode(path)) for path in adapter.files.values()]
        if not all(source.is_file() for source in sources):
            raise CheckpointError("its files are gone: put them back, or load it from elsewhere")
        for source, copy in zip(sources, copies, strict=True):
            shutil.copyfile(source, copy)
        if content_digest(copies) != adapter.digest:
            raise CheckpointError("its files have changed since it was loaded: load it again")
        try:
            return _updates(load_tensors(copies[1]), read_settings(copies[0]), base)
        except CheckpointError as error:
            raise CheckpointError(str(error).replace(f"{folder}/", "")) from None


def _updates(
    tensors: dict[str, Tensor], settings: Settings, base: CountedWeights
) -> dict[str, Update]:
    pairs: dict[str, dict[str, Tensor]] = defaultdict(dict)
    # Backwards, so that LoRA on the embeddings is named before the copy of them that comes with it.
    for name in sorted(tensors, reverse=True):
        if match := _MATRIX.fullmatch(name):
            pairs[match[1]][match[2]] = tensors[name].detach()
        elif not (match := _COPY.fullmatch(name)):
            raise CheckpointError(
                f"{name} is not a linear layer's lora_A or lora_B: {MERGE_ADVICE}"
            )
        elif not base.holds(f"{match[1]}.weight", tensors[name]):
            raise CheckpointError(
                f"{name} differs from the model's own. If only quantization changed it, save with "
                f"save_embedding_layers=False. Otherwise {MERGE_ADVICE}"
            )
    if not pairs:
        raise CheckpointError("it holds no weights: save it again")
    settings.check_targets(pairs)
    updates, sizes = {}, settings.ranks_and_scales(pairs)
    for module, pair in pairs.items():
        if len(pair) < 2 or not all(t.ndim == 2 and t.is_floating_point() for t in pair.values()):
            raise CheckpointError(f"{module} needs a lora_A and a lora_B, both matrices of floats")
        a, b, (rank, scale) = pair["A"], pair["B"], sizes[module]
        if not a.shape[0] == b.shape[1] == rank:
            raise CheckpointError(
                f"{module} has shapes {list(a.shape)} and {list(b.shape)}, but {CONFIG_FILE} gives "
                f"it rank {rank}: take both files from one run"
            )
        updates[module] = Update(a, b, scale)
    return updates
