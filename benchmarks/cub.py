"""Builds and calls cub_peer.cu."""

import ctypes
import functools
import hashlib
import importlib.util
import shutil
import subprocess
from collections.abc import Callable
from pathlib import Path
from typing import Any

SOURCE = Path(__file__).with_name("cub_peer.cu")
BUILD = SOURCE.parents[1] / "build" / "benchmarks"


def _newer_headers() -> list[str]:
    """The CUB of the nvidia-cuda-cccl package, which is newer and faster than the toolkit's."""
    nvidia = importlib.util.find_spec("nvidia")
    roots = map(Path, nvidia.submodule_search_locations) if nvidia else ()
    return [f"-I{folder}" for root in roots for folder in root.glob("cu13/include/cccl")]


def build(architecture: str = "native") -> Path | None:
    """The peer library, or None without nvcc."""
    built = BUILD / f"cub_peer_{hashlib.sha256(SOURCE.read_bytes()).hexdigest()[:12]}.so"
    if not built.exists():
        if not shutil.which("nvcc"):
            return None
        BUILD.mkdir(parents=True, exist_ok=True)
        flags = ["-O3", "-std=c++17", f"-arch={architecture}", "-shared", "-Xcompiler", "-fPIC"]
        subprocess.run(["nvcc", *flags, *_newer_headers(), SOURCE, "-o", built], check=True)
    return built


@functools.cache
def _library() -> ctypes.CDLL | None:
    built = build()
    return ctypes.CDLL(built) if built else None


def version() -> str | None:
    number = _library() and _library().version()
    return number and f"{number // 100000}.{number // 100 % 1000}.{number % 100}"


def peer(name: str, a: Any, b: Any = None, *, rows: int = 1) -> Callable[[], None] | None:
    """A call of the peer `name` on PyTorch tensors, or None if this CUB lacks it."""
    import torch  # building needs no PyTorch

    function = getattr(_library(), name, None)
    if function is None:
        return None
    tensors = [a, b, *(None if x is None else torch.empty_like(x) for x in (a, b))]
    size = ctypes.c_size_t()

    def run(workspace: torch.Tensor | None) -> None:
        work, *arrays = (
            None if x is None else ctypes.c_void_p(x.data_ptr()) for x in (workspace, *tensors)
        )
        if status := function(work, ctypes.byref(size), *arrays, rows, a.shape[-1]):
            raise RuntimeError(f"CUB's {name} failed with CUDA error {status}")

    run(None)
    return functools.partial(run, torch.empty(size.value + 1, dtype=torch.uint8, device="cuda"))
