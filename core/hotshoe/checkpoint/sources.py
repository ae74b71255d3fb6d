"""Where a model's files are: a folder, one file, or the Hugging Face hub."""

# Unlike os.path, pathlib raises for an unknown ~user and for a place that may not be read.
# ruff: noqa: PTH110, PTH111, PTH112

import errno
import logging
import re
from collections.abc import Iterable
from dataclasses import dataclass
from os.path import exists, expanduser, isdir, isfile
from pathlib import Path

from hotshoe.errors import CheckpointError
from hotshoe.spec import Source

logger = logging.getLogger("hotshoe")

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_UNUSABLE_FOLDER = (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOTDIR, errno.ENOSPC)


def open_source(model: str, revision: str | None, download_dir: str | None) -> Source:
    name, tag = _split_tag(model)
    if is_hub_name(name):
        return _open_hub(name, tag, revision, download_dir)
    source = _open_local(name, tag)
    if revision:
        raise CheckpointError(f"{model} is a local path, which has no revisions: drop that")
    return source


def is_hub_name(name: str) -> bool:
    """A path that exists comes first."""
    return bool(_HUB_NAME.fullmatch(name)) and not exists(name)


def _split_tag(model: str) -> tuple[str, str | None]:
    """Only a folder or an owner/name takes a tag. Any other colon is part of a path."""
    name, _, tag = model.rpartition(":")
    takes_tag = isdir(expanduser(name)) or ("/" in name and is_hub_name(name))
    return (name, tag) if tag and takes_tag and not exists(expanduser(model)) else (model, None)


@dataclass
class LocalSource:
    name: str
    tag: str | None
    folder: Path
    files: list[str]
    file: str | None = None

    def files_of_kind(self, suffix: str, magic: bytes) -> list[str]:
        return [
            name
            for name in ([self.file] if self.file else self.files)
            if name.endswith(suffix) or self._starts_with(name, magic)
        ]

    def fetch(self, *files: str) -> list[Path]:
        return [self.folder / name for name in files]

    def _starts_with(self, name: str, magic: bytes) -> bool:
        try:
            with (self.folder / name).open("rb") as file:
                return file.read(len(magic)) == magic
        except OSError:
            return False


def _open_local(name: str, tag: str | None) -> Source:
    path = Path(expanduser(name))
    try:
        if not (name and path.exists()):
            raise CheckpointError(
                f"{name!r} does not exist: give a folder, a file, or a hub name (owner/name)"
            )
        if path.is_dir():
            modules = path.glob("[0-9]*_[A-Z]*/*")  # As in sentence-transformers' 1_Pooling.
            templates = path.glob("additional_chat_templates/*")
            files = _names(path, [*path.iterdir(), *modules, *templates])
            return LocalSource(name, tag, path, files)
        if not path.is_file():
            raise CheckpointError(f"{name} is neither a folder nor a regular file")
        path.open("rb").close()
    except OSError as error:
        raise CheckpointError(f"cannot read {name}: {error.strerror}") from None
    # Unlike `iterdir`, `glob` is content with a folder that may not be listed.
    files = _names(path.parent, {path, *path.parent.glob("*")})
    return LocalSource(name, tag, path.parent, files, path.name)


def _names(folder: Path, paths: Iterable[Path]) -> list[str]:
    return sorted(path.relative_to(folder).as_posix() for path in filter(isfile, paths))


@dataclass
class HubSource:
    name: str
    tag: str | None
    files: list[str]
    _revision: str | None
    _commit: str
    _cache: str | None
    file = None

    def files_of_kind(self, suffix: str, magic: bytes) -> list[str]:
        return [name for name in self.files if name.endswith(suffix)]

    def fetch(self, *files: str) -> list[Path]:
        return [self._download(name) for name in files]

    def _download(self, name: str) -> Path:
        from huggingface_hub import hf_hub_download

        try:
            path = hf_hub_download(self.name, name, revision=self._revision, cache_dir=self._cache)
        except Exception as error:  # Its HTTP library, and so its errors, differ by release.
            raise _hub_error(self.name, error) from error
        # The first file notes the revision's commit, for offline use. Asking for the rest by
        # commit keeps them consistent, and takes no request for those that are cached.
        self._revision = self._commit
        return Path(path)


def _open_hub(name: str, tag: str | None, revision: str | None, cache: str | None) -> Source:
    from huggingface_hub import model_info

    try:
        info = model_info(name, revision=revision, timeout=10)
    except Exception as error:  # Its HTTP library, and so its errors, differ by release.
        folder = _cached_folder(name, revision, cache)
        if folder is None:
            raise _hub_error(name, error) from error
        logger.info("The hub did not answer for %s, so the cached copy is used", name)
        return LocalSource(name, tag, folder, _names(folder, folder.rglob("*")))
    files = [sibling.rfilename for sibling in info.siblings or ()]
    return HubSource(name, tag, files, revision, str(info.sha), cache)


def _cached_folder(name: str, revision: str | None, cache: str | None) -> Path | None:
    from huggingface_hub import snapshot_download

    try:
        # Asking for no file accepts a copy of only some, as of one quantization among many.
        folder = snapshot_download(
            name, revision=revision, cache_dir=cache, local_files_only=True, ignore_patterns="*"
        )
    except (OSError, ValueError):
        return None
    return Path(folder)


def _hub_error(name: str, error: Exception) -> CheckpointError:
    from huggingface_hub import errors

    status = getattr(getattr(error, "response", None), "status_code", None)
    if isinstance(error, errors.GatedRepoError):
        cause = "it is gated. Accept its terms on the hub, and set HF_TOKEN"
    elif isinstance(error, errors.RevisionNotFoundError):
        cause = "it has no such revision. Give one of its branches, tags or commits"
    elif status in (401, 403, 404):
        cause = (
            f"there is no such folder, and the hub answered {status}. Check the name, and set "
            "HF_TOKEN if the model is private"
        )
    elif isinstance(error, OSError) and error.errno in _UNUSABLE_FOLDER:
        cause = (
            f"the folder for downloads cannot be used ({error}). Set HF_HOME, or pass "
            "--download-dir"
        )
    else:
        cause = " ".join(f"{type(error).__name__}: {error}".split())
    return CheckpointError(f"cannot get {name}: {cause}")
