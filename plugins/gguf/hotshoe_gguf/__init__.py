"""GGUF checkpoints, decoded into the weight layouts that every device runs."""

from hotshoe.spec import (
    REFERENCE_SCORE,
    Answers,
    Checkpoint,
    CheckpointNeed,
    Offer,
    Refusal,
    hookimpl,
)

HOTSHOE_API_VERSION = 2


@hookimpl
def hotshoe_checkpoint_formats(need: CheckpointNeed) -> Answers[Checkpoint]:
    def build() -> Checkpoint:
        from hotshoe_gguf.checkpoint import GgufCheckpoint

        return GgufCheckpoint(need.source)

    if need.source.files_of_kind(".gguf", b"GGUF"):
        # Beside safetensors, a GGUF file is usually a lossy copy of them.
        yield Offer("gguf", REFERENCE_SCORE - 1, build)
    else:
        yield Refusal("gguf", "found no GGUF file")
