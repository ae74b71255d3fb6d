"""From options to speculation: whether there is any, and its draft model."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from hotshoe.checkpoint import open_checkpoint
from hotshoe.checkpoint.tokens import read_vocabulary
from hotshoe.config import EngineConfig
from hotshoe.engine.loading import load_model
from hotshoe.engine.speculation.draft_model import DraftModel
from hotshoe.engine.speculation.drafter import MOST_REAL_TOKENS
from hotshoe.engine.speculation.lookup import MAX_VOCABULARY
from hotshoe.errors import ConfigError, HotshoeError
from hotshoe.host import Host
from hotshoe.messages import ModelInfo
from hotshoe.spec import Checkpoint, Device

logger = logging.getLogger("hotshoe")

_CACHE_SHARE = 0.05
"""Of free memory. The main model's cache leaves at least three times as much."""
_STEP_TOKENS = 128
"""It reads a long prompt over several steps, so that no token waits long for it."""


def may_speculate(config: EngineConfig, host: Host, info: ModelInfo) -> bool:
    """Unasked, only where it changes no bit of any output."""
    if config.speculative_method == "none" or info.vocab_size > MAX_VOCABULARY:
        return False
    asked = config.speculative_method == "ngram" or config.speculative_model
    return bool(asked or host.batch_invariant)


def load_draft_model(
    config: EngineConfig, main_host: Host, device: Device, main: Checkpoint
) -> DraftModel | None:
    """Call it before the main model is loaded, whose cache takes the memory that is left."""
    if not config.speculative_model:
        return None
    own = EngineConfig(
        model=config.speculative_model,
        download_dir=config.download_dir,
        quantization=config.speculative_quantization,
        max_num_seqs=MOST_REAL_TOKENS,
        max_num_batched_tokens=_STEP_TOKENS,
        kv_cache_memory=int(device.memory().free * _CACHE_SHARE),
        swap_space=0,
        enable_prefix_caching=config.enable_prefix_caching,
        enforce_eager=config.enforce_eager,
        max_images_per_request=0,
    )
    # Its kernels have no bearing on the outputs, so they are not among the main model's choices.
    host, vocabulary = Host(main_host.plugins, config.force), read_vocabulary(main)
    with _speaking_of("speculative_model"):
        checkpoint = open_checkpoint(host, own)
        _check_tokens(read_vocabulary(checkpoint), vocabulary, config)
        model = load_model(own, host, device, checkpoint)
        if model.info.pooling:
            raise ConfigError(f"{own.model} gives vectors, not tokens: name a model that generates")
    return DraftModel(model)


def _check_tokens(draft: dict[str, int], main: dict[str, int], config: EngineConfig) -> None:
    """Either may have tokens past the other's last: files pad their vocabularies differently."""
    spellings = {token_id: token for token, token_id in main.items()}
    differing = [(i, token) for token, i in draft.items() if spellings.get(i, token) != token]
    if differing:
        token_id, token = min(differing)
        raise ConfigError(
            f"{config.speculative_model} has another tokenizer than {config.model} (token "
            f"{token_id} is {token!r}, not {spellings[token_id]!r}): name a smaller model of the "
            "same family"
        )


@contextmanager
def _speaking_of(subject: str) -> Iterator[None]:
    """Or what is logged and raised would seem to be about the main model."""

    def label(record: logging.LogRecord) -> bool:
        record.msg = f"{subject}: {record.msg}"
        return True

    logger.addFilter(label)
    try:
        yield
    except HotshoeError as error:
        raise type(error)(f"{subject}: {error}") from None
    finally:
        logger.removeFilter(label)
