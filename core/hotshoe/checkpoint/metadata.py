"""The small files that transformers saves beside a model's weights."""

import json
from pathlib import Path
from typing import Any

from hotshoe.spec import CheckpointError, Source

_LFS_POINTER = b"version https://git-lfs"


def check_downloaded(path: Path) -> None:
    """Refuse a file that cannot be read, or that only stands for one."""
    try:
        with path.open("rb") as file:
            start = file.read(len(_LFS_POINTER))
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {error.strerror}") from None
    if start == _LFS_POINTER:
        raise CheckpointError(
            f"{path} is a Git LFS pointer, not the file itself: run `git lfs pull`"
        ) from None


def read_text(source: Source, name: str) -> str:
    (path,) = source.fetch(name)
    check_downloaded(path)
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise CheckpointError(f"cannot read {path} as UTF-8 text: {error}") from None


def read_json(source: Source, name: str) -> dict[str, Any]:
    """Empty when the file is absent."""
    if name not in source.files:
        return {}
    try:
        value = json.loads(read_text(source, name))
    except ValueError as error:
        raise CheckpointError(f"{name} of {source.name} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise CheckpointError(f"{name} of {source.name} must hold a JSON object")
    return value
