"""NVRTC, and the names under which its code is cached. None of this needs a GPU."""

import subprocess
import sys

import jax
import numpy as np
import pytest
from emulator import H100
from kernel_sample import SAMPLE

import jax_scan
from jax_scan._backends.cuda import cache, compiler, custom_call, devices
from jax_scan._backends.cuda.devices import Target

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="NVRTC is installed on Linux only")

TARGETS = {"sm_75": Target((75,), 40, 64 * 1024), "sm_90": H100}
TRIVIAL = 'extern "C" __global__ void nothing() {}'


@pytest.fixture(autouse=True)
def cold_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("JAX_SCAN_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("JAX_SCAN_BACKEND", raising=False)
    compiler.compile_image.cache_clear()
    jax.clear_caches()
    yield
    jax.clear_caches()


def lower_for_cuda(function, *arguments):
    return jax.jit(function).trace(*arguments).lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", SAMPLE)
def test_kernels_compile(monkeypatch, x64, rng, name, target):
    monkeypatch.setattr(devices, "target", lambda: TARGETS[target])
    call = SAMPLE[name](rng)
    text = lower_for_cuda(call.function, *call.arguments)
    assert any(f"@{custom}" in text for custom in custom_call.TARGETS)
    assert r'images = "\7FELF' in text


@pytest.mark.parametrize("architecture", [None, 990])
def test_an_unknown_gpu_gets_ptx(architecture):
    assert b".entry nothing" in compiler.compile_image(TRIVIAL, architecture)


def test_the_setting_turns_kernels_off(monkeypatch):
    monkeypatch.setenv("JAX_SCAN_BACKEND", "xla")
    assert "custom_call" not in lower_for_cuda(jax_scan.cumsum, np.ones(5))


def test_a_compile_error_shows_the_log():
    with pytest.raises(RuntimeError, match='identifier "missing" is undefined'):
        compiler.compile_image("int value() { return missing; }", 90)


def test_missing_nvrtc_names_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    compiler._nvrtc.cache_clear()
    with pytest.raises(RuntimeError, match=r"pip install '.\[cuda13\]'"):
        lower_for_cuda(jax_scan.cumsum, np.ones(5))


def test_nvrtc_works_if_another_library_opened_it():
    from cuda.pathfinder import load_nvidia_dynamic_lib

    program = f"""
import ctypes
ctypes.CDLL({load_nvidia_dynamic_lib("nvrtc").abs_path!r})
from jax_scan._backends.cuda import compiler
assert compiler.compile_image({TRIVIAL!r}, 90)
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_an_old_gpu_is_refused(monkeypatch):
    monkeypatch.setattr(devices._launcher, "devices", lambda: [(70, 80, 96 * 1024)])
    with pytest.raises(RuntimeError, match=r"sm_70.*JAX_SCAN_BACKEND=xla"):
        devices.visible.__wrapped__()


def test_the_cache_is_keyed_by_all_that_matters(monkeypatch):
    built = []
    monkeypatch.setattr(compiler, "_build", lambda *what: built.append(what) or b"image")
    compile_anew = compiler.compile_image.__wrapped__
    for source, architecture in [("a", 90), ("a", 90), ("b", 90), ("a", 80)]:
        assert compile_anew(source, architecture) == b"image"
    monkeypatch.setattr(compiler, "headers", lambda: {"common.cuh": b"changed"})
    compile_anew("a", 90)
    assert len(built) == len(list(cache.directory().iterdir())) == 4
