"""Compiles generated source with NVRTC."""

import contextlib
import ctypes
import functools
import importlib.metadata
import re
from pathlib import Path
from typing import Any

from jax_scan import _launcher
from jax_scan._backends.cuda.core import cache
from jax_scan._backends.cuda.core.devices import OLDEST_ARCHITECTURE

KERNEL_DIR = Path(_launcher.__file__).parent / _launcher.KERNEL_DIR

_MINIMAL = "--minimal"  # it leaves out built-in declarations that no kernel uses
_FLAGS = ("--std=c++17", "--device-as-default-execution-space", _MINIMAL)
_FAMILIES = OLDEST_ARCHITECTURE, 80, 90, 100, 120  # a cubin also runs on later minor versions
_PTX_ARCHITECTURE = 90
_OLDEST_NVRTC = 12, 4  # older ones cannot compile every kernel
_NVRTC_PACKAGES = {"12": "nvidia-cuda-nvrtc-cu12", "13": "nvidia-cuda-nvrtc"}
_REMEDY = (
    "Install jax_scan with its cuda13 extra, or cuda12 if JAX uses CUDA 12: in the project's "
    "folder, run `pip install '.[cuda13]'`."
)


def _open_packaged_nvrtc(major: str) -> None:
    """Opens the NVRTC of that CUDA version if pip installed it. The bindings then use that one.

    They would otherwise take the newest, whose code the driver for an older extra refuses.
    """
    with contextlib.suppress(ImportError, KeyError):
        for file in importlib.metadata.files(_NVRTC_PACKAGES[major]) or ():
            if file.name == f"libnvrtc.so.{major}":
                ctypes.CDLL(str(file.locate()))


@functools.cache
def _nvrtc() -> Any:
    try:
        from cuda.bindings import __version__, nvrtc

        _open_packaged_nvrtc(__version__.partition(".")[0])
        _, major, minor = nvrtc.nvrtcVersion()
    except (ImportError, OSError, RuntimeError) as error:
        raise RuntimeError(
            f"jax_scan compiles its GPU kernels with NVRTC, which did not load. {_REMEDY}"
        ) from error
    if (major, minor) < _OLDEST_NVRTC:
        oldest = ".".join(map(str, _OLDEST_NVRTC))
        raise RuntimeError(
            f"jax_scan needs NVRTC {oldest} or later, and found {major}.{minor}. {_REMEDY}"
        )
    # NVRTC 13.0 cannot find its own builtins if it was opened by its path.
    with contextlib.suppress(ImportError, OSError, RuntimeError, TypeError):
        from cuda.pathfinder import load_nvidia_dynamic_lib

        library = Path(load_nvidia_dynamic_lib("nvrtc").abs_path)
        ctypes.CDLL(str(library.with_name(f"libnvrtc-builtins.so.{major}.{minor}")))
    return nvrtc


def _call(name: str, *arguments: Any) -> Any:
    status, *results = getattr(_nvrtc(), name)(*arguments)
    if status != 0:
        raise RuntimeError(f"{name} failed with {status.name}")
    return results[0] if len(results) == 1 else results


def _read(what: str, program: Any) -> bytes:
    content = bytearray(_call(f"nvrtcGet{what}Size", program))
    _call(f"nvrtcGet{what}", program, content)
    return bytes(content)


@functools.cache
def _header(name: str) -> str:
    return (KERNEL_DIR / name).read_text("utf-8")


def headers(source: str) -> dict[str, str]:
    """Returns the text of each header that `source` includes, directly or not, by name."""
    found, pending = dict[str, str](), [source]
    while pending:
        for name in re.findall(r'^#include "(.*)"', pending.pop(), re.MULTILINE):
            if name not in found:
                pending.append(found.setdefault(name, _header(name)))
    return found


def _build(source: str, flags: tuple[str, ...], output: str) -> bytes:
    included = headers(source)
    names, texts = ([x.encode() for x in part] for part in (included, included.values()))
    program = _call("nvrtcCreateProgram", source.encode(), b"kernel.cu", len(names), texts, names)
    try:
        try:
            _call("nvrtcCompileProgram", program, len(flags), [flag.encode() for flag in flags])
        except RuntimeError as error:
            log = _read("ProgramLog", program).rstrip(b"\0").decode(errors="replace")
            raise RuntimeError(
                f"jax_scan could not compile a kernel: {error}\n{log}\n"
                "Set JAX_SCAN_BACKEND=xla to run without the kernels."
            ) from None
        return _read(output, program)
    finally:
        _call("nvrtcDestroyProgram", program)


@functools.cache
def _identity() -> bytes:
    """Names NVRTC's build. Its version lacks the patch number, but the header of its PTX has it."""
    return _build("", (_MINIMAL,), "PTX")


def every_architecture() -> list[int | None]:
    """Lists enough architectures to serve any supported GPU, newest first, then None for PTX.

    PTX alone would need a driver as new as NVRTC, and would lack the later instructions.
    """
    known = _call("nvrtcGetSupportedArchs")
    return [*(a for a in _FAMILIES[::-1] if a in known), None]


@functools.lru_cache(maxsize=256)
def compile_image(source: str, architecture: int | None) -> bytes:
    """Returns a cubin for `architecture`, or PTX where that is None or newer than NVRTC."""
    known = _call("nvrtcGetSupportedArchs")
    if architecture in known:
        output, name = "CUBIN", f"sm_{architecture}"
    else:
        nearest = max(a for a in known if a <= (architecture or _PTX_ARCHITECTURE))
        output, name = "PTX", f"compute_{nearest}"
    flags = (*_FLAGS, f"--gpu-architecture={name}")
    key = cache.digest(_identity(), *flags, source, *headers(source).values())
    return cache.fetch(key, lambda: _build(source, flags, output))
