"""Whatever befalls the disk cache, it costs time and nothing else."""

import contextlib
import os
import resource
import stat
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from jax_scan._backends.cuda.core import cache

NOBODY = 65534
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can give files away")


@pytest.fixture(autouse=True)
def chosen(monkeypatch):
    with tempfile.TemporaryDirectory() as folder:  # unlike tmp_path, others can reach it
        os.chmod(folder, 0o777)
        monkeypatch.setenv("JAX_SCAN_CACHE_DIR", folder)
        yield Path(folder)


def fetch(content, key="key"):
    return cache.fetch(key, lambda: content)


def stored():
    return sorted(path.name for path in cache.directory().iterdir())


@contextlib.contextmanager
def without_privileges():
    own = os.geteuid()
    os.seteuid(own or NOBODY)
    try:
        yield
    finally:
        os.seteuid(own)


@pytest.mark.parametrize(
    "damage",
    [
        lambda entry: b"",
        lambda entry: entry[:20],
        lambda entry: entry[:-1],
        lambda entry: entry + b"\0",
        lambda entry: entry[:-1] + b"?",
        lambda entry: bytes(len(entry)),
        lambda entry: (cache.directory() / "other").read_bytes(),
    ],
)
def test_a_damaged_entry_is_rebuilt(damage):
    fetch(b"first"), fetch(b"other", "other")
    entry = cache.directory() / "key"
    entry.write_bytes(damage(entry.read_bytes()))
    assert fetch(b"second") == fetch(b"third") == b"second"


def test_a_folder_in_place_of_an_entry():
    (cache.directory() / "key").mkdir(parents=True)
    assert (fetch(b"first"), fetch(b"second")) == (b"first", b"second")
    assert stored() == ["key"]


@pytest.mark.parametrize("place", ["file", "file/below", "~no-such-user/cache"])
def test_a_place_that_cannot_be_a_folder(monkeypatch, chosen, place):
    monkeypatch.chdir(chosen)
    monkeypatch.setenv("JAX_SCAN_CACHE_DIR", place)
    Path("file").touch()
    assert (fetch(b"first"), fetch(b"second")) == (b"first", b"second")
    assert os.listdir() == ["file"]


def test_a_read_only_cache_still_serves():
    with without_privileges():
        fetch(b"first")
        cache.directory().chmod(0o500)
        assert (fetch(b"second"), fetch(b"new", "new")) == (b"first", b"new")
        assert stored() == ["key"]


def test_a_write_that_fails_halfway_leaves_nothing():
    limits, content = resource.getrlimit(resource.RLIMIT_FSIZE), bytes(2**20)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**19, limits[1]))  # as on a full disk
    try:
        got = fetch(content)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (got, stored()) == (content, [])


def test_a_failed_build_is_not_hidden():
    def build():
        raise RuntimeError("no compiler")

    with pytest.raises(RuntimeError, match="no compiler"):
        cache.fetch("key", build)


def test_the_least_recently_used_make_room(monkeypatch, chosen):
    monkeypatch.setattr(cache, "MOST_BYTES", 3500)
    (chosen / "not ours").write_bytes(bytes(9999))
    for age, key in enumerate("abc"):
        fetch(bytes(1000), key)
        os.utime(cache.directory() / key, (age, age))
    fetch(b"", "a"), fetch(bytes(1000), "d")
    assert stored() == ["a", "c", "d"]
    assert (chosen / "not ours").exists()


def test_it_is_private(chosen):
    def mode(path):
        return stat.S_IMODE(path.stat().st_mode)

    fetch(b"first")
    assert (mode(cache.directory()), mode(cache.directory() / "key")) == (0o700, 0o600)
    cache.directory().chmod(0o777)
    assert fetch(b"second") == b"first"
    assert (mode(cache.directory()), mode(chosen)) == (0o700, 0o777)


def test_a_link_is_not_followed(chosen):
    fetch(b"first")
    cache.directory().rename(chosen / "elsewhere")
    cache.directory().symlink_to(chosen / "elsewhere")
    assert fetch(b"second") == b"second"


@as_root
@pytest.mark.parametrize("name", ["", "key"], ids=["folder", "entry"])
def test_another_users_code_is_not_run(name):
    fetch(b"theirs")
    os.chown(cache.directory() / name, NOBODY, -1)
    assert fetch(b"ours") == b"ours"


# It stores, reads and evicts a few entries, once all of its kind are ready.
RACER = """
import random, runpy, sys
fetch = runpy.run_path(sys.argv[1])["fetch"]
fetch.__globals__["MOST_BYTES"] = 500_000
print(flush=True), sys.stdin.read()
builds = []
for key in random.choices("abcdefgh", k=500):
    content = key.encode() * 99_000
    assert fetch(key, lambda: builds.append(key) or content) == content
assert 0 < len(builds) < 500
"""


def test_racing_processes():
    command, pipe = [sys.executable, "-c", RACER, cache.__file__], subprocess.PIPE
    with contextlib.ExitStack() as stack:
        start = (subprocess.Popen(command, stdin=pipe, stdout=pipe) for _ in range(4))
        racers = list(map(stack.enter_context, start))
        assert [racer.stdout.readline() for racer in racers] == [b"\n"] * 4
        for racer in racers:
            racer.stdin.close()
    assert [racer.returncode for racer in racers] == [0] * 4
    assert set(stored()) <= set("abcdefgh")
