"""Compiles in several processes at once, to fill the disk caches before anything is timed.

A worker is the running command again, with `--claims FOLDER`. It takes a job by creating the job's
file in that folder, and leaves there why the job failed, or nothing.
"""

import signal
import subprocess
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory

_UNFINISHED = "compiling it killed a worker, or outlasted --compile-seconds"


def describe(failure: Exception) -> str:
    return f"{type(failure).__name__}: {failure}"[:600]


def work(jobs: Sequence[Callable[[], object]], claims: Path, seconds_each: int) -> None:
    """Does each job that no other worker has taken."""
    for number, job in enumerate(jobs):
        claim = claims / str(number)
        try:
            with claim.open("x") as file:
                file.write(_UNFINISHED)
        except FileExistsError:
            continue
        signal.alarm(seconds_each)  # with no handler, this ends even a worker that is in C++
        try:
            job()
            claim.write_text("")
        except Exception as failure:
            claim.write_text(describe(failure))
        signal.alarm(0)


def run_workers(jobs: int, workers: int) -> dict[int, str]:
    """Returns why each job that failed did so, by the job's number."""
    with TemporaryDirectory() as folder:
        command = [sys.executable, *sys.orig_argv[1:], f"--claims={folder}"]

        def claimed() -> list[Path]:
            return list(Path(folder).iterdir())

        def keep_one_working(_: int) -> None:
            """Replaces a worker that dies, unless it died before any job was taken."""
            while (before := len(claimed())) < jobs:
                ended = subprocess.run(command, capture_output=True, text=True)
                if ended.returncode:
                    last_words = ended.stderr[-600:]
                    print(f"A worker ended with {ended.returncode}. {last_words}", file=sys.stderr)
                if len(claimed()) == before:
                    return

        with ThreadPoolExecutor(max(workers, 1)) as threads:
            list(threads.map(keep_one_working, range(min(workers, jobs))))
        return {int(claim.name): why for claim in claimed() if (why := claim.read_text())}
