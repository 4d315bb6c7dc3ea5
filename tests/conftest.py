"""Chooses where a test runs, and proves that it ran there.

Kernels run on the GPU if JAX has one, and otherwise in the emulator.
"""

import collections
import dataclasses
import os
import shutil
import zlib

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # workers share the GPU
if not shutil.which("nvidia-smi"):  # most of the time would go to optimising code that runs once
    os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")

import emulator
import jax
import numpy as np
import pytest

from jax_scan import _cpu
from jax_scan._backends.cuda import (
    bands,
    compact_plan,
    custom_call,
    scan_tuning,
    search_tuning,
    sort_tuning,
    top_k_tuning,
    tree_tuning,
)

jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_numpy_rank_promotion", "raise")

# Tiles of a few hundred items, so that small arrays have many.
SMALL_SCAN = scan_tuning.ScanBudget(
    longest_whole_bytes=2048,
    whole_bytes=2048,
    whole_threads=64,
    chained_bytes=3072,
    chained_threads=64,
    small_threads=64,
    lone_group_stretches=2,
    chained_width_bytes=128,
    window=2,
    in_flight=32,
    prefetch_bytes=4096,
    clustered_input_bytes=0,
)
SMALL_SORT = sort_tuning.SortBudget(
    methods="merge",
    transposes=0,
    merge_items=3,
    small_merge_items=3,
    team=64,
    short_row_threads=64,
    least_narrow_bytes=0,
    narrow_tile_bytes=1024,
    radix_threads=256,
    wide_radix_threads=256,
    most_radix_items=2,
    window=2,
    count_threads=64,
    count_items=2,
)


SMALL_TREE = tree_tuning.TreeBudget(most_states=32, most_threads=32, run_bytes=16)
SMALL_TOP_K = top_k_tuning.TopKBudget(
    network_threads=64,
    top_k_methods="network tree",
    select_items=6,
    lone_select_threads=32,
    most_lone_counted=40,
    most_select_threads=64,
    reduce_threads=32,
    reduce_bytes=32,
)
SMALL_COMPACT = compact_plan.CompactBudget(
    compact_threads=64, compact_rounds=2, compact_tiles=0.01, compact_group=8, compact_window=2
)
SMALL_SEARCH = search_tuning.SearchBudget(
    search_threads=64,
    search_items=3,
    search_resident_threads=2,
    tree_bytes=4096,
    tree_keys_per_query=512,
    least_indexed_queries=512,
    queries_of_wide_steps=4,
    queries_of_widest_steps=1,
    index_threads=32,
)


def on_gpu():
    return jax.default_backend() == "gpu"


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a real GPU")
    config.addinivalue_line("markers", "emulated: runs its kernels on the CPU even beside a GPU")
    config.addinivalue_line("markers", "sampled: too slow to emulate in every case")
    config.addinivalue_line("markers", "launches_nothing: no kernel may run")


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="run every case of the sampled tests")
    parser.addoption("--soak-calls", type=int, help="how many calls the soak makes")


def pytest_collection_modifyitems(config, items):
    """Keeps the same third of a sampled test's cases on each back end, unless there is a GPU."""
    if config.getoption("all") or on_gpu():
        return
    groups = collections.defaultdict(list)
    for item in items:
        if item.get_closest_marker("sampled"):
            params = item.callspec.params
            path = params.get("backend") or params.get("without_native")
            if path != "native":  # those compile nothing
                groups[item.function, path].append(item)
    dropped = set()
    for cases in groups.values():
        cases.sort(key=lambda item: zlib.crc32(item.name.encode()))
        dropped.update(cases[(len(cases) + 2) // 3 :])
    config.hook.pytest_deselected(items=list(dropped))
    items[:] = [item for item in items if item not in dropped]


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not on_gpu():
        pytest.skip("needs a GPU")


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


def _run_on(path, request, patch):
    """Sets up `path`, and yields the list of plans that the test lowers."""
    plans, dirty_emit = [], emulator.with_dirty_results(custom_call.emit)

    def recording_emit(plan, *rest):
        if custom_call._rehearsal.get(None) is None:
            plans.append(plan)
        return dirty_emit(plan, *rest)

    patch.setattr(custom_call, "emit", recording_emit)
    patch.setenv("JAX_SCAN_BACKEND", "xla" if path == "xla" else "")
    if path == "small":
        patch.setattr(scan_tuning, "BUDGET", SMALL_SCAN)
        patch.setattr(sort_tuning, "BUDGET", SMALL_SORT)
        patch.setattr(tree_tuning, "BUDGET", SMALL_TREE)
        patch.setattr(top_k_tuning, "BUDGET", SMALL_TOP_K)
        patch.setattr(bands, "SHORT", ())
        patch.setattr(compact_plan, "BUDGET", SMALL_COMPACT)
        patch.setattr(search_tuning, "BUDGET", SMALL_SEARCH)
    emulated = not on_gpu() or request.node.get_closest_marker("emulated")
    if emulated:
        emulator.install(patch)
        launches = emulator.launch_count()
    jax.clear_caches()
    with jax.default_device(jax.devices("cpu" if emulated else None)[0]):
        yield plans
    jax.clear_caches()
    expected = path != "xla" and not request.node.get_closest_marker("launches_nothing")
    if emulated:
        # Not the converse: an earlier test's other devices may still be launching.
        assert emulator.launch_count() > launches or not expected
    assert bool(plans) == expected


@pytest.fixture
def kernels(request, monkeypatch):
    """The kernels, with small tiles."""
    yield from _run_on("small", request, monkeypatch)


@pytest.fixture
def tuned(request, monkeypatch):
    """The kernels, with the tiles that users get."""
    yield from _run_on("tuned", request, monkeypatch)


@pytest.fixture
def native(request, monkeypatch):
    """The CPU kernels, with small tasks on several threads."""
    monkeypatch.setenv("JAX_SCAN_BACKEND", "")
    _cpu.tune(threads=3, piece=256)
    calls = _cpu.call_count()
    jax.clear_caches()
    with jax.default_device(jax.devices("cpu")[0]):
        yield
    jax.clear_caches()
    _cpu.tune()
    assert (_cpu.call_count() > calls) != bool(request.node.get_closest_marker("launches_nothing"))


@pytest.fixture(params=["small", "xla"])
def without_native(request, monkeypatch):
    """The CUDA kernels and plain XLA in turn, for what the CPU kernels do not cover."""
    yield from _run_on(request.param, request, monkeypatch)


@pytest.fixture(params=["small", "xla", "native"])
def backend(request, monkeypatch):
    """Each back end in turn."""
    if request.param == "native":
        yield request.getfixturevalue("native") or []
    else:
        yield from _run_on(request.param, request, monkeypatch)


@pytest.fixture(params=["merge", "block_radix", "radix"])
def each_sort(request, monkeypatch, kernels):
    """Each method of sorting in turn, with small tiles."""
    transposes = int(request.param == "radix")
    budget = dataclasses.replace(SMALL_SORT, methods=request.param, transposes=transposes)
    monkeypatch.setattr(sort_tuning, "BUDGET", budget)
    yield kernels
    family = f"Device{request.param.title().replace('_', '')}Sort<"
    sorts = [plan.source for plan in kernels if plan.target == custom_call.SORT]
    assert all(family in source for source in sorts if "DeviceTranspose<" not in source)
