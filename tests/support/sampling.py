"""A pytest plugin that chooses which cases of each test run."""

import collections
import fnmatch
import re
import zlib

import jax

# These fixtures' parameters choose a kernel or a back end. Each choice keeps some cases.
_KERNELS, _BACK_ENDS = ("each_sort", "each_method", "each_kernel"), ("backend", "without_native")

# On other versions of JAX and NVRTC, the first files run whole, the second with one case on each
# back end, and the third not at all. The rest run one case of each test.
_WHOLE = "*_errors.py", "*_drop_ins.py", "*_accelerate*", "*/test_transformations.py", "*_waits.py"
_EACH_BACK_END = "*/api/*", "*/operators/*", "*/sharding/*", "*_derivatives.py"
_UNAFFECTED = "*/project/*", "*_tiles.py", "*_cache.py", "*_compiler.py", "*_stress.py", "*_gpus.py"
_OF_ML_DTYPES = re.compile("bfloat16|float8|int4")


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="run every case of the sampled tests")
    parser.addoption("--compatibility", action="store_true", help="run what depends on JAX")


def _is_among(item, patterns):
    return any(fnmatch.fnmatch(item.nodeid.partition("::")[0], pattern) for pattern in patterns)


def _groups(items, fixtures_of):
    """Returns the cases that each test has on one path, in the same order on every run."""
    groups = collections.defaultdict(list)
    for item in sorted(items, key=lambda item: zlib.crc32(item.name.encode())):
        params = item.callspec.params if hasattr(item, "callspec") else {}
        path = tuple(params[name] for name in fixtures_of(item) if name in params)
        groups[item.nodeid.partition("[")[0], path].append(item)
    return ((path, cases) for (_, path), cases in groups.items())


def _a_third(items):
    for path, cases in _groups(items, lambda _: _KERNELS + _BACK_ENDS):
        is_costly = cases[0].get_closest_marker("sampled") and "native" not in path
        yield from cases[: (len(cases) + 2) // 3] if is_costly else cases


def _for_compatibility(items):
    items = [item for item in items if not _is_among(item, _UNAFFECTED)]
    for _, cases in _groups(items, lambda x: _KERNELS + _BACK_ENDS * _is_among(x, _EACH_BACK_END)):
        yield from cases if _is_among(cases[0], _WHOLE) else cases[:1]
        if not cases[0].get_closest_marker("sampled"):
            yield from (item for item in cases if _OF_ML_DTYPES.search(item.name))


def pytest_collection_modifyitems(config, items):
    if config.getoption("compatibility"):
        kept = set(_for_compatibility(items))
    else:
        is_whole = config.getoption("all") or jax.default_backend() == "gpu"
        kept = set(items if is_whole else _a_third(items))
    config.hook.pytest_deselected(items=[item for item in items if item not in kept])
    items[:] = [item for item in items if item in kept]
