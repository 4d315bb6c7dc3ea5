"""A pytest plugin that chooses which cases of each test run."""

import collections
import fnmatch
import zlib

import jax

# The fixtures whose parameter chooses a back end or a kernel. Each choice keeps some cases.
_PATHS = "backend", "without_native", "each_sort", "each_method", "each_kernel"

# How much a file's tests can differ between versions of JAX. The rest are in between.
_MOST = "*/api/*", "*/operators/*", "*/sharding/*", "*_derivatives.py", "*_drop_ins.py"
_NOT_AT_ALL = "*/project/*", "*_tiles.py", "*_cache.py", "*_compiler.py", "*_stress.py"


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="run every case of the sampled tests")
    parser.addoption("--compatibility", action="store_true", help="run what depends on JAX")


def _is_among(item, patterns):
    return any(fnmatch.fnmatch(item.nodeid.partition("::")[0], pattern) for pattern in patterns)


def _kept(config, item, path, count):
    """Returns how many to keep of the `count` cases that a test has on one path."""
    is_sampled = item.get_closest_marker("sampled")
    if config.getoption("compatibility"):
        if _is_among(item, _NOT_AT_ALL):
            return 0
        return count if _is_among(item, _MOST) and not is_sampled else 1
    is_cheap = jax.default_backend() == "gpu" or "native" in path
    return count if config.getoption("all") or is_cheap or not is_sampled else (count + 2) // 3


def pytest_collection_modifyitems(config, items):
    groups = collections.defaultdict(list)
    for item in items:
        params = item.callspec.params if hasattr(item, "callspec") else {}
        path = tuple(params[name] for name in _PATHS if name in params)
        groups[item.nodeid.partition("[")[0], path].append(item)
    dropped = set()
    for (_, path), cases in groups.items():
        cases.sort(key=lambda item: zlib.crc32(item.name.encode()))  # the same ones on every run
        dropped.update(cases[_kept(config, cases[0], path, len(cases)) :])
    config.hook.pytest_deselected(items=list(dropped))
    items[:] = [item for item in items if item not in dropped]
