"""Runs the CUDA back end on the CPU: real plans, the real launcher, and the kernels' own source."""

import ctypes
import dataclasses
import functools
import os
import re
import subprocess
import tempfile
from pathlib import Path

import jax

from jax_scan import _launcher
from jax_scan._backends import KERNELS
from jax_scan._backends.cuda.core import cache, compiler, custom_call, devices
from jax_scan._backends.cuda.core.program import Program, size_in_bytes

HERE = Path(__file__).parent
BUILD = HERE.parents[2] / "build" / "emulator"
H100 = devices.Target(architectures=(90,), multiprocessors=132, shared_bytes=227 * 1024, cluster=8)

_COMPILE = [os.environ.get("CXX", "c++"), "-std=c++17", "-fPIC", "-fno-strict-aliasing", "-pipe"]
_KERNEL_FLAGS = ["-O0", "-fvisibility=hidden", "-fno-exceptions", "-fno-asynchronous-unwind-tables"]


@functools.cache
def _fingerprint():
    own = [path.read_bytes() for path in sorted(HERE.glob("*.*"))]
    return cache.digest(*own, *compiler.headers().values())


def _build(arguments, source="", suffix=".so"):
    library = BUILD / f"{cache.digest(_fingerprint(), source, *arguments)[:24]}{suffix}"
    if not library.exists():
        BUILD.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=BUILD) as folder:  # other workers build too
            draft = Path(folder, library.name)
            command = [*_COMPILE, *arguments, "-o", str(draft)]
            done = subprocess.run(command, input=source, text=True, capture_output=True)
            assert done.returncode == 0, done.stderr
            draft.replace(library)
    return str(library)


@functools.cache
def driver():
    path = _build(["-shared", "-O2", str(HERE / "driver.cc"), str(HERE / "scheduler.cc")])
    return ctypes.CDLL(path, ctypes.RTLD_LOCAL)


@functools.cache
def _precompiled_headers():
    """They save a third of a kernel's time. NVRTC's tests show that each header includes enough."""
    paths = HERE / "intrinsics.h", *sorted(compiler.KERNEL_DIR.glob("*/*.cuh"))
    includes = [word for path in paths for word in ("-include", str(path))]
    flags = [*_KERNEL_FLAGS, f"-I{compiler.KERNEL_DIR}", *includes, "-x", "c++-header", os.devnull]
    return _build(flags, suffix=".h.gch").removesuffix(".gch")


def _compile_images(source, _):
    link = ["-shared", "-Wl,--no-as-needed", driver()._name]
    source = re.sub("#include .*", "", source)
    flags = [*_KERNEL_FLAGS, *link, "-x", "c++", "-include", _precompiled_headers(), "-"]
    return [_build(flags, source).encode()]


def launch_count():
    return driver().launch_count()


def with_dirty_results(emit):
    """Wraps `custom_call.emit` to fill every result, and the scratch, with junk beforehand."""

    def dirty_emit(plan, operands, results, *rest):
        program = Program()
        program.kernels, program.messages = plan.program.kernels, plan.program.messages
        for result in range(len(results) + bool(plan.scratch)):
            buffer = len(operands) + result
            program.fill(buffer, size_in_bytes(buffer), byte=0x5A)  # reads as a published carry
        program.words += plan.program.words
        return emit(dataclasses.replace(plan, program=program), operands, results, *rest)

    return dirty_emit


@functools.cache
def _register_handlers():
    handler = _launcher.host_handler(driver()._name)
    for target in custom_call.TARGETS:
        jax.ffi.register_ffi_target(target, handler, platform="cpu")


def install(patch):
    """Sends CPU calls down the CUDA path, for as long as the pytest.MonkeyPatch lasts."""
    _register_handlers()
    patch.setattr(custom_call, "compile_images", _compile_images)
    patch.setattr(devices, "visible", lambda: H100)
    for kernels in KERNELS.values():
        patch.setitem(kernels, "cpu", kernels["cuda"])
