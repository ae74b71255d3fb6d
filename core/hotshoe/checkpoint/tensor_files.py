"""One file of tensors: safetensors, or a pickle from which only tensors are let out."""

import pickle
import zipfile
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from torch.torch_version import TorchVersion

from hotshoe.checkpoint.metadata import check_downloaded
from hotshoe.memory import is_lack_of_memory
from hotshoe.spec import CheckpointError

_SAFE_TORCH = "2.10"
"""Before this, a crafted file could get past `weights_only`: CVE-2026-24747."""


def load_tensors(path: Path) -> dict[str, Tensor]:
    if path.suffix == ".bin":
        return load_pickle(path)
    with open_safetensors(path) as file:
        return {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118


def open_safetensors(path: Path) -> Any:
    try:
        return safe_open(path, framework="pt")
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {error}") from None
    except SafetensorError as error:
        raise _damaged(path, error) from None


def require_safe_torch(pickle_name: str) -> None:
    if TorchVersion(torch.__version__) < _SAFE_TORCH:
        raise CheckpointError(
            f"{pickle_name} is a pickle, which can run code in torch {torch.__version__}: upgrade "
            f"to torch {_SAFE_TORCH} or later, or use safetensors"
        )


def load_pickle(path: Path) -> dict[str, Tensor]:
    require_safe_torch(str(path))
    # Files from before torch 1.6 are not archives, and cannot be mapped.
    mmap = zipfile.is_zipfile(path)
    try:
        tensors = torch.load(path, map_location="cpu", weights_only=True, mmap=mmap)
    except pickle.UnpicklingError as error:
        if "GLOBAL" in str(error):
            raise CheckpointError(
                f"{path} holds Python objects other than tensors, and loading those could run "
                "its code: use safetensors"
            ) from None
        # torch wraps the cause in advice to turn `weights_only` off.
        raise _damaged(path, error.__context__ or error) from None
    except Exception as error:  # A damaged pickle can raise anything.
        if mmap and is_lack_of_memory(error):
            raise
        raise _damaged(path, error) from None
    if not isinstance(tensors, dict) or not all(
        isinstance(name, str) and isinstance(tensor, Tensor) and tensor.layout == torch.strided
        for name, tensor in tensors.items()
    ):
        raise CheckpointError(f"{path} must hold a state dict, which maps names to dense tensors")
    return tensors


def _damaged(path: Path, error: BaseException) -> CheckpointError:
    check_downloaded(path)
    cause = " ".join(str(error).split())[:200]
    return CheckpointError(f"{path} is truncated or damaged ({cause}): download it again")
