"""Too little memory is one line, wherever it is first felt."""

import mmap
import os
import shutil
import subprocess
import sys
from contextlib import suppress

import pytest
import torch

from hotshoe import LLM
from hotshoe.errors import ConfigError, EngineError
from hotshoe.memory import lack_of_memory_explained
from hotshoe.spec.machine import MEMORY_SHARE_VARIABLE, host_memory
from tests.server.harness import HOTSHOE

BEYOND_ANY_MACHINE = 1 << 60


@pytest.mark.parametrize(
    "allocate",
    [bytearray, lambda size: mmap.mmap(-1, size), lambda size: torch.empty(size, dtype=torch.int8)],
    ids=["python", "system", "torch"],
)
def test_each_allocator_is_understood(allocate):
    with pytest.raises(EngineError, match="not enough memory"), lack_of_memory_explained():
        allocate(BEYOND_ANY_MACHINE)


@pytest.mark.parametrize("error", [RuntimeError("a bug"), FileNotFoundError(2, "absent")])
def test_other_errors_pass(error):
    with pytest.raises(type(error)), lack_of_memory_explained():
        raise error


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux counts mappings as data")
@pytest.mark.parametrize("command", [["generate", "Hi"], ["serve", "--port", "0"]])
def test_weights_that_cannot_be_mapped(tiny_model, tmp_path, command):
    folder, size = shutil.copytree(tiny_model, tmp_path / "model"), 1 << 36
    header = b'{"x":{"dtype":"U8","shape":[%d],"data_offsets":[0,%d]}}' % (size, size)
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.truncate(file.tell() + size)  # Sparse.
    limited = ["sh", "-c", f'ulimit -d {size >> 11} && exec "$@"', "sh", *HOTSHOE]
    result = subprocess.run(
        [*limited, command[0], folder, *command[1:]], capture_output=True, text=True
    )
    shutil.rmtree(folder)
    [line] = result.stderr.splitlines()
    assert result.returncode == 1 and line.startswith("hotshoe: error: there is not enough memory")


@pytest.mark.skipif(sys.platform != "linux", reason="the message is glibc's")
@pytest.mark.parametrize("command", [["generate", "Hi"], ["serve", "--port", "0"]])
def test_too_little_room_to_import_torch(tmp_path, monkeypatch, command):
    """A stand-in fails as torch does, since the limit that it needs differs by build."""
    failure = "libtorch_cpu.so: failed to map segment from shared object"
    (tmp_path / "torch.py").write_text(f"raise ImportError({failure!r})")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    limited = ["sh", "-c", f'ulimit -v {1 << 30} && exec "$@"', "sh", *HOTSHOE]
    result = subprocess.run(
        [*limited, command[0], tmp_path, *command[1:]], capture_output=True, text=True
    )
    [line] = result.stderr.splitlines()
    assert line.startswith(f"hotshoe: error: there is not enough memory ({failure})")


def test_weights_beyond_free_memory_are_warned_of(tiny_model, monkeypatch, caplog):
    options = {"threads": 1, "max_model_len": 32}
    LLM(tiny_model, **options).close()
    assert "The weights take" not in caplog.text
    size = (tiny_model / "model.safetensors").stat().st_size
    monkeypatch.setenv(MEMORY_SHARE_VARIABLE, str(size / 2 / host_memory().total))
    with suppress(ConfigError):  # There may be no room for a KV cache either.
        LLM(tiny_model, **options).close()
    assert "The weights take" in caplog.text
