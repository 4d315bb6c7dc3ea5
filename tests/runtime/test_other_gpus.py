"""Each family of kernels, as it is planned for GPUs on which it has never run."""

import functools
import re
import struct
import sys

import jax
import kernel_sample
import pytest
from overrides import H100, OTHER_GPUS, borrow_limits, override

import jax_scan
from jax_scan._backends.cuda.core import compiler, devices
from jax_scan._backends.cuda.core.program import Program, Value
from jax_scan._backends.cuda.core.sizes import REGISTERS, round_up

# Calls of the sample, and the families that each launches.
FAMILIES = {
    "clustered rows": "Scan",
    "tree of short rows": "TreeScan",
    "passes of teams of warps": "TreePass",
    "segment sums": "SegmentReduce",
    "merges": "MergeSort",
    "compared merges": "ComparatorSort",
    "block sort": "BlockRadixSort",
    "transposed radix": "Transpose RadixSort",
    "top-k network of columns": "NetworkTopK",
    "top-k of whole rows": "TreeTopK",
    "quantiles of short rows": "NetworkKth",
    "nucleus of rows": "BlockKth",
    "nucleus of long rows": "LongKth",
    "nonzero bytes": "Compact",
    "search of small tables": "Search",
    "rounded gradient of weights": "Loop OuterSum",
}


@pytest.fixture
def launches(monkeypatch):
    """For each program, the entry and the shared memory of every launch."""
    found, launch = {}, Program.launch

    def recording(program, entry, blocks, shared_bytes, *others):
        found.setdefault(program, []).append((entry, shared_bytes))
        launch(program, entry, blocks, shared_bytes, *others)

    monkeypatch.setattr(Program, "launch", recording)
    return found


def registers_in(cubin):
    """Reads each kernel's count from its record in the cubin, by the kernel's name."""
    (start,), (size, count) = (
        struct.unpack_from("<Q", cubin, 40),
        struct.unpack_from("<HH", cubin, 58),
    )
    sections = [struct.unpack_from("<4xI16xQQI", cubin, start + i * size) for i in range(count)]
    _, symbols, _, link = next(section for section in sections if section[0] == 2)  # SHT_SYMTAB

    def name(symbol):
        first = sections[link][1] + struct.unpack_from("<I", cubin, symbols + 24 * symbol)[0]
        return cubin[first : cubin.index(0, first)].decode()

    records = re.findall(b"\x04\x2f\x08\x00(.{8})", cubin, re.DOTALL)  # EIATTR_REGCOUNT
    return {name(symbol): n for symbol, n in struct.iter_unpack("<II", b"".join(records))}


def test_every_family_is_listed():
    headers = "".join(path.read_text() for path in compiler.KERNEL_DIR.glob("*/*.cuh"))
    listed = " ".join(FAMILIES.values()).split()
    assert set(listed) == set(re.findall(r"^class Device(\w+)", headers, re.MULTILINE))


@pytest.mark.skipif(sys.platform != "linux", reason="NVRTC is installed on Linux only")
@pytest.mark.emulated
@pytest.mark.sampled
@pytest.mark.parametrize("gpu", OTHER_GPUS)
@pytest.mark.parametrize("call", FAMILIES)
def test_it_is_right_and_fits(tuned, launches, x64, call, gpu):
    override(target=(target := OTHER_GPUS[gpu]))
    kernel_sample.check(call)
    sources = "".join(plan.source for plan in tuned)
    assert all(f"Device{family}<" in sources for family in FAMILIES[call].split())
    for plan in tuned:
        registers = registers_in(compiler.compile_image(plan.source, *target.architectures))
        for entry, shared_bytes in launches[plan.program]:
            if isinstance(shared_bytes, Value):  # it depends on the length
                shared_bytes = plan.tuning.shared_bytes(plan.tuning.threads)
            assert shared_bytes <= target.shared_bytes and entry.cluster <= target.cluster
            assert 0 < round_up(registers[entry.name], 8) * entry.threads <= REGISTERS


def test_the_tests_can_plan_for_another_gpu(monkeypatch):
    monkeypatch.setattr(devices, "visible", functools.cache(lambda: H100))
    monkeypatch.setenv("JAX_SCAN_TEST_GPU", "sm_86")
    override(platform="cuda")
    x = jax.ShapeDtypeStruct((2**14,), "float32")
    assert "cluster=8" in jax_scan.explain(jax_scan.cumsum, x)
    borrow_limits()
    assert "cluster=1" in jax_scan.explain(jax_scan.cumsum, x)
    assert devices.visible().architectures == (90,)
