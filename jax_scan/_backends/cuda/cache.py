"""Keeps compiled kernels on disk. Any fault of the cache costs a compilation and nothing else."""

import contextlib
import hashlib
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

_CHECKSUM_BYTES = hashlib.sha256().digest_size


def directory() -> Path:
    if chosen := os.environ.get("JAX_SCAN_CACHE_DIR"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "jax_scan"


def digest(*parts: str | bytes) -> str:
    """Names a sequence of texts."""
    hashes = (hashlib.sha256(p if isinstance(p, bytes) else p.encode()).digest() for p in parts)
    return hashlib.sha256(b"".join(hashes)).hexdigest()


def fetch(key: str, build: Callable[[], bytes]) -> bytes:
    """Returns the entry named `key`, building and storing it if it is missing or damaged."""
    # RuntimeError is a user without a home folder.
    with contextlib.suppress(OSError, RuntimeError):
        entry = (directory() / key).read_bytes()
        checksum, content = entry[:_CHECKSUM_BYTES], entry[_CHECKSUM_BYTES:]
        if checksum == hashlib.sha256(content).digest():
            return content
    content = build()
    with contextlib.suppress(OSError, RuntimeError):
        _store(directory() / key, hashlib.sha256(content).digest() + content)
    return content


def _store(path: Path, entry: bytes) -> None:
    # By rename, so that a racing process sees a whole entry or none.
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        draft = Path(folder, path.name)
        draft.write_bytes(entry)
        draft.replace(path)
