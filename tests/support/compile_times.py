"""A pytest plugin that reports how much of a run went to each compiler."""

import collections
import functools
import time

import emulator
import jax
import pytest

from jax_scan._backends.cuda.core import compiler

_counts, _seconds = collections.Counter(), collections.Counter()


def _add(name, seconds):
    _counts[name] += 1
    _seconds[name] += seconds


def _timed(name, function):
    @functools.wraps(function)
    def timed(*arguments):
        start = time.perf_counter()
        try:
            return function(*arguments)
        finally:
            _add(name, time.perf_counter() - start)

    return timed


def _hear(event, seconds, **_):
    if event.endswith("backend_compile_duration"):
        _add("XLA, or its cache", seconds)


def pytest_configure():
    emulator._compile = _timed("the emulator's C++", emulator._compile)
    compiler._build = _timed("NVRTC", compiler._build)
    jax.monitoring.register_event_duration_secs_listener(_hear)


def pytest_sessionfinish(session):
    getattr(session.config, "workeroutput", {})["compiled"] = dict(_counts), dict(_seconds)


@pytest.hookimpl(optionalhook=True)
def pytest_testnodedown(node):
    counts, seconds = getattr(node, "workeroutput", {}).get("compiled", ({}, {}))
    _counts.update(counts)
    _seconds.update(seconds)


def pytest_terminal_summary(terminalreporter):
    for name, seconds in _seconds.most_common():
        terminalreporter.write_line(f"{seconds:5.0f} s in {_counts[name]} compilations by {name}")
