"""From a model's name to its config, tokenizer and weights."""

from hotshoe.checkpoint.sources import open_source
from hotshoe.config import EngineConfig
from hotshoe.errors import CheckpointError, NoOfferError
from hotshoe.host import Host
from hotshoe.spec import Checkpoint, CheckpointNeed, QuantizationNeed

# vLLM's name for safetensors files that bitsandbytes wrote.
_FORMAT_ALIASES = {"bitsandbytes": "safetensors"}


def open_checkpoint(host: Host, config: EngineConfig) -> Checkpoint:
    source = open_source(config.model, config.revision, config.download_dir)
    load_format = config.load_format.lower()
    try:
        checkpoint = host.checkpoint(
            CheckpointNeed(source), _FORMAT_ALIASES.get(load_format, load_format)
        )
    except NoOfferError as error:
        is_gguf = source.files_of_kind(".gguf", b"GGUF")
        advice = host.plugins.advice("gguf") if is_gguf else []
        raise CheckpointError(". ".join([str(error), *advice])) from None

    need = QuantizationNeed(checkpoint, config.quantization and config.quantization.lower())
    if not need.stored and need.requested in (None, checkpoint.quantization):
        return checkpoint
    try:
        return host.quantization(need)
    except NoOfferError as error:
        advice = host.plugins.advice("quant")
        raise CheckpointError(". ".join([str(error), *advice])) from None
