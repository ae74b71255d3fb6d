"""Whether the weights fit: a process that the system kills for memory cannot say why."""

import logging

import torch
from humanize import naturalsize

from hotshoe.config import EngineConfig
from hotshoe.spec import Checkpoint, Device

logger = logging.getLogger("hotshoe")


def warn_if_too_large(
    checkpoint: Checkpoint, config: EngineConfig, device: Device, dtype: torch.dtype
) -> None:
    """Not a refusal, since some tensors may stay unread, and there may be swap."""
    if config.quantization:
        return
    size = checkpoint.num_bytes // config.num_ranks
    if not checkpoint.quantization:
        size = size * dtype.itemsize // checkpoint.dtype.itemsize
    if size > (free := device.memory().free):
        logger.warning(
            "The weights take %s, and only %s is free, so loading may fail or be "
            "killed: free some memory, or use a smaller or quantized model",
            naturalsize(size, binary=True),
            naturalsize(free, binary=True),
        )
