"""Times jax_scan on some cases under variations of a tuning budget.

    python -m benchmarks.tune 'cumsum .268435456' window=2,4 chained_bytes=37888,76800

Fields are those of a budget, such as ScanBudget. Each combination gets its time in
microseconds, and that of its first call in seconds.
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

import jax_scan
from benchmarks.cases import CASES, name_of
from benchmarks.clock import copy_microseconds
from benchmarks.measure import time_library
from jax_scan._backends.cuda.scan import tree_tuning
from jax_scan._backends.cuda.scan import tuning as scan_tuning
from jax_scan._backends.cuda.select import compact_tuning, search_tuning, top_k_tuning
from jax_scan._backends.cuda.sort import tuning as sort_tuning

_TUNED = scan_tuning, sort_tuning, tree_tuning, top_k_tuning, compact_tuning, search_tuning


@contextlib.contextmanager
def budget_with(changes: dict[str, Any]) -> Iterator[None]:
    """Changes each budget that has all these fields; two have a `window`."""
    modules = [m for m in _TUNED if changes.keys() <= vars(m.BUDGET).keys()]
    if not modules:
        raise ValueError(f"no budget has all the fields {list(changes)}")
    jax.clear_caches()
    with contextlib.ExitStack() as patches:
        for module in modules:
            budget = dataclasses.replace(module.BUDGET, **changes)
            patches.enter_context(mock.patch.object(module, "BUDGET", budget))
        yield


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
                with budget_with(changes):
                    microseconds, seconds, *_ = time_library(case, jax_scan)
                print(f"{microseconds:10.1f} {seconds:6.2f}  {changes}", flush=True)
            print(f"{copy_microseconds(case.moved_bytes):10.1f}  copy")


if __name__ == "__main__":
    main()
