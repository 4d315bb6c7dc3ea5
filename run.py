"""Sets up a virtual environment in .venv, installs jax_scan into it, and runs one task.

python run.py demo
python run.py test [pytest's arguments]
python run.py lint
python run.py sanitize
python run.py bench [case patterns] [--all] [--write]
"""

import hashlib
import os
import re
import shutil
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
# The sanitizers need a build of their own.
ENVIRONMENT = ROOT / ("build/sanitized" if sys.argv[1:2] == ["sanitize"] else ".venv")
PYTHON = ENVIRONMENT / "bin" / "python"


def run(*command: str | Path) -> None:
    if status := subprocess.run(command, cwd=ROOT).returncode:
        sys.exit(status)


def cuda_extras() -> list[str]:
    """The extra that suits this machine's NVIDIA driver, if it has one."""
    if not shutil.which("nvidia-smi"):
        return []
    query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    driver = re.match(r"\d+", subprocess.run(query, capture_output=True, text=True).stdout)
    if not driver:
        return []
    return ["cuda13" if int(driver[0]) >= 580 else "cuda12"]


def install(extras: list[str]) -> None:
    """Installs the checkout, unless it is installed with these extras and needs no rebuild."""
    sources = sorted([*ROOT.glob("cuda/host/*"), *ROOT.glob("cpu/*")])
    inputs = [ROOT / "pyproject.toml", ROOT / "CMakeLists.txt", *sources]
    build = hashlib.sha256(b"".join(path.read_bytes() for path in inputs)).hexdigest()
    stamp = ENVIRONMENT / "installed"
    present = stamp.read_text().split() if stamp.exists() and PYTHON.exists() else []
    if {build, *extras} <= set(present):
        return
    if not present:
        print(f"Creating {ENVIRONMENT}", flush=True)
        venv.create(ENVIRONMENT, with_pip=True, clear=True, symlinks=True)
    extras = sorted({*extras, *present[1:]})
    requirement = f".[{','.join(extras)}]" if extras else "."
    print(f"Installing {requirement}", flush=True)
    run(PYTHON, "-m", "pip", "install", "-q", "--disable-pip-version-check", "-e", requirement)
    stamp.write_text(" ".join([build, *extras]))


def lint() -> None:
    run(PYTHON, "-m", "ruff", "check")
    run(PYTHON, "-m", "ruff", "format", "--check")
    run(PYTHON, "-m", "mypy")
    sources = [
        path
        for folder in ("cpu", "cuda", "tests", "benchmarks")
        for path in sorted((ROOT / folder).rglob("*"))
        if path.suffix in (".cc", ".h", ".cu", ".cuh")
    ]
    run(PYTHON.with_name("clang-format"), "--dry-run", "--Werror", *sources)


def sanitize() -> None:
    """Runs the CPU kernels' tests under AddressSanitizer and UBSan, with GCC on Linux."""
    os.environ["CXXFLAGS"] = "-fsanitize=address,undefined -fno-sanitize-recover=all"
    install(["test"])
    # Python itself is not instrumented, so the runtime must come first, with the C++ one it wraps.
    find = [
        [os.environ.get("CXX", "c++"), f"-print-file-name=lib{name}.so"]
        for name in ("asan", "stdc++")
    ]
    libraries = (subprocess.check_output(command, text=True).strip() for command in find)
    os.environ.update(LD_PRELOAD=" ".join(libraries), ASAN_OPTIONS="detect_leaks=0")
    run(PYTHON, "-m", "pytest", "--capture=sys", "-k", "test_cpu or native")


def main() -> None:
    task, *arguments = sys.argv[1:] or [""]
    if task not in ("demo", "test", "lint", "sanitize", "bench"):
        sys.exit(__doc__)
    if task == "sanitize":
        return sanitize()
    # Each install compiles the extensions, so lint also brings what the tests after it need.
    install(cuda_extras() + {"demo": [], "lint": ["lint", "test"]}.get(task, [task]))
    if task == "lint":
        lint()
    elif task == "test":
        workers = min(os.cpu_count() or 1, 8)  # each holds a context on the GPU
        run(PYTHON, "-m", "pytest", f"--numprocesses={workers}", *arguments)
    else:
        run(PYTHON, "-m", "jax_scan" if task == "demo" else "benchmarks", *arguments)


if __name__ == "__main__":
    main()
