"""Keeps compiled kernels on disk. Any fault of the cache costs a compilation and nothing else."""

import contextlib
import functools
import hashlib
import os
import secrets
import stat
from collections.abc import Callable, Iterator
from pathlib import Path

MOST_BYTES = 256 * 2**20

_CHECKSUM_BYTES = 64
_FAULTS = OSError, RuntimeError  # the second is a user without a home folder


def directory() -> Path:
    """Returns a folder of this user's within the chosen one, which others may share."""
    chosen = os.environ.get("JAX_SCAN_CACHE_DIR")
    chosen = chosen or os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "jax_scan")
    return Path(chosen).expanduser() / f"jax_scan_kernels_{os.geteuid()}"


def digest(*parts: str | bytes) -> str:
    """Names a sequence of texts."""
    hashes = (hashlib.sha256(p if isinstance(p, bytes) else p.encode()).digest() for p in parts)
    return hashlib.sha256(b"".join(hashes)).hexdigest()


def fetch(key: str, build: Callable[[], bytes]) -> bytes:
    """Returns the entry named `key`, building and storing it if it is missing or damaged."""
    with contextlib.suppress(*_FAULTS), _private_folder() as folder:
        if (found := _load(folder, key)) is not None:
            return found
    content = build()
    with contextlib.suppress(*_FAULTS), _private_folder() as folder:
        _make_room(folder, _CHECKSUM_BYTES + len(content))
        _store(folder, key, digest(key, content).encode() + content)
    return content


@contextlib.contextmanager
def _private_folder() -> Iterator[int]:
    """Opens the cache's folder. Entries are code that will run, so nobody else may supply one.

    Files are opened through the descriptor, so the folder cannot be swapped after its check.
    """
    path = directory()
    path.mkdir(mode=0o700, parents=True, exist_ok=True)
    folder = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        facts = os.fstat(folder)
        if facts.st_uid != os.geteuid():
            raise PermissionError(f"{path} is another user's")
        if stat.S_IMODE(facts.st_mode) & 0o077:  # as after a copy, or a mount's change of modes
            os.fchmod(folder, facts.st_mode & 0o700)
        yield folder
    finally:
        os.close(folder)


def _within(folder: int) -> Callable[[str, int], int]:
    return functools.partial(os.open, mode=0o600, dir_fd=folder)


def _load(folder: int, key: str) -> bytes | None:
    with open(key, "rb", opener=_within(folder)) as file:
        is_own = os.fstat(file.fileno()).st_uid == os.geteuid()
        checksum, content = file.read(_CHECKSUM_BYTES), file.read()
        with contextlib.suppress(OSError):  # the disk may be read-only
            os.utime(file.fileno())  # for _make_room
    return content if is_own and checksum == digest(key, content).encode() else None


def _store(folder: int, key: str, entry: bytes) -> None:
    # By rename, so that a racing process sees a whole entry or none.
    draft = f"{key}.{secrets.token_hex(8)}"
    try:
        with open(draft, "xb", opener=_within(folder)) as file:
            file.write(entry)
        os.replace(draft, key, src_dir_fd=folder, dst_dir_fd=folder)
    except OSError:
        os.unlink(draft, dir_fd=folder)
        raise


def _make_room(folder: int, size: int) -> None:
    """Deletes the entries that were used longest ago, and so in time any abandoned drafts."""
    entries = []
    for name in os.listdir(folder):
        with contextlib.suppress(OSError):  # another process may be deleting too
            facts = os.stat(name, dir_fd=folder)
            entries.append((facts.st_mtime_ns, facts.st_size, name))
    for _, own_size, name in sorted(entries, reverse=True):
        if (size := size + own_size) > MOST_BYTES:
            with contextlib.suppress(OSError):
                os.unlink(name, dir_fd=folder)
