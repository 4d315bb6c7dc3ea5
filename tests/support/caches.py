"""Where the tests keep compiled code from one run to the next. Deleting it is always safe."""

import os
from pathlib import Path

_HOME = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
FOLDER = Path(os.environ.get("JAX_SCAN_TEST_CACHE") or f"{_HOME}/jax_scan_tests").expanduser()
