"""Times jax_scan on some cases under variations of a tuning budget.

    python -m benchmarks.tune 'cumsum .268435456' window=2,4 chained_bytes=37888,76800

Fields are those of ScanBudget or of SortBudget; every combination is timed.
"""

import argparse
import contextlib
import dataclasses
import itertools
import re
from collections.abc import Iterator
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp

import jax_scan
from benchmarks.cases import CASES, Case, name_of
from benchmarks.clock import copy_microseconds, device_microseconds
from jax_scan._backends.cuda import scan_tuning, sort_tuning


@contextlib.contextmanager
def budget_with(changes: dict[str, Any]) -> Iterator[None]:
    """Changes each budget that has all these fields; both have a `window`."""
    modules = [m for m in (scan_tuning, sort_tuning) if changes.keys() <= vars(m.BUDGET).keys()]
    if not modules:
        raise ValueError(f"no budget has all the fields {list(changes)}")
    jax.clear_caches()
    with contextlib.ExitStack() as patches:
        for module in modules:
            budget = dataclasses.replace(module.BUDGET, **changes)
            patches.enter_context(mock.patch.object(module, "BUDGET", budget))
        yield


def time_variant(case: Case, changes: dict[str, Any]) -> float:
    arguments: list[Any] = [jnp.from_dlpack(x) for x in case.inputs]
    with budget_with(changes):
        run = jax.jit(lambda *arrays: case.job(jax_scan, *arrays)).lower(*arguments).compile()
    return device_microseconds(lambda: jax.block_until_ready(run(*arguments)))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.tune", usage=__doc__)
    parser.add_argument("pattern")
    parser.add_argument("fields", nargs="+", metavar="field=a,b")
    options = parser.parse_args()
    choices = dict(field.split("=") for field in options.fields)
    for entry in CASES:
        if not re.search(options.pattern, name_of(entry)):
            continue
        with jax.enable_x64("int64" in entry):
            case = entry[0](*entry[1:])
            print(name_of(entry))
            for values in itertools.product(*(text.split(",") for text in choices.values())):
                parsed = (int(value) if value.isdigit() else value for value in values)
                changes = dict(zip(choices, parsed, strict=True))
                print(f"{time_variant(case, changes):10.1f}  {changes}", flush=True)
            print(f"{copy_microseconds(case.moved_bytes):10.1f}  copy")


if __name__ == "__main__":
    main()
