"""Installs jax_scan into a virtual environment, by default .venv, and runs one task.

python run.py demo
python run.py test [--all] [pytest's arguments]
python run.py lint
python run.py bench [case patterns | --write]
python run.py stress      # on a GPU: compute-sanitizer, and a soak of 10,000 calls
python run.py sanitize    # the CPU kernels under AddressSanitizer and UBSan
python run.py package     # a wheel of the last commit, and its tests on the oldest JAX

With --libraries, a task also installs Flax, dynamax and the others that tests/libraries needs.
"""

import hashlib
import os
import re
import shutil
import subprocess
import sys
import tempfile
import tomllib
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
PIP_INSTALL = "-m", "pip", "install", "-q", "--disable-pip-version-check"
LIBRARIES = "--libraries"
OLDEST_ML_DTYPES = "ml_dtypes==0.5.*"  # the oldest series that the oldest JAX accepts
OLDEST_NVRTC = "nvidia-cuda-nvrtc==13.0.*; sys_platform == 'linux'"  # of those that the tests take

# Run outside the checkout, by the Python that has the package installed. It takes the version.
CHECK_INSTALL = """
import pathlib, sys, jax_scan
folder = pathlib.Path(jax_scan.__file__).parent
assert folder.is_relative_to(sys.prefix), folder
assert (folder / "py.typed").exists() and (folder / "kernels/scan/device_scan.cuh").exists()
assert jax_scan.__version__ == sys.argv[1]
"""


def run(*command: str | Path, cwd: Path = ROOT) -> None:
    if status := subprocess.run(command, cwd=cwd).returncode:
        sys.exit(status)


def create(environment: Path) -> Path:
    """Returns its Python."""
    print(f"Creating {environment}", flush=True)
    venv.create(environment, with_pip=True, clear=True, symlinks=True)
    return environment / "bin" / "python"


def cuda_extras() -> list[str]:
    """The extra that suits this machine's NVIDIA driver, if it has one."""
    if not shutil.which("nvidia-smi"):
        return []
    query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    driver = re.match(r"\d+", subprocess.run(query, capture_output=True, text=True).stdout)
    if not driver:
        return []
    return ["cuda13" if int(driver[0]) >= 580 else "cuda12"]


def optional_extras() -> list[str]:
    return cuda_extras() + ["libraries"] * (LIBRARIES in sys.argv)


def install(*wanted: str, environment: Path = ROOT / ".venv") -> Path:
    """Installs the checkout with those extras, unless that needs no rebuild. Returns the Python."""
    sources = sorted([*ROOT.glob("cuda/host/*"), *ROOT.glob("cpu/*")])
    inputs = [ROOT / "pyproject.toml", ROOT / "CMakeLists.txt", *sources]
    build = hashlib.sha256(b"".join(path.read_bytes() for path in inputs)).hexdigest()
    python, stamp = environment / "bin" / "python", environment / "installed"
    present = stamp.read_text().split() if stamp.exists() and python.exists() else []
    extras = sorted({*wanted, *optional_extras(), *present[1:]})
    if [build, *extras] != present:
        if not present:
            create(environment)
        requirement = f".[{','.join(extras)}]" if extras else "."
        print(f"Installing {requirement}", flush=True)
        run(python, *PIP_INSTALL, "-e", requirement)
        stamp.write_text(" ".join([build, *extras]))
    return python


def pytest(python: Path, *arguments: str, cwd: Path = ROOT) -> None:
    workers = min(os.cpu_count() or 1, 8)  # each holds a context on the GPU
    run(python, "-m", "pytest", f"--numprocesses={workers}", *arguments, cwd=cwd)


def demo() -> None:
    run(install(), "-m", "jax_scan")


def test(*arguments: str) -> None:
    pytest(install("test"), *arguments)


def lint() -> None:
    # Each install compiles the extensions, so this one also brings what tests after it need.
    python = install("lint", "test")
    run(python, "-m", "ruff", "check")
    run(python, "-m", "ruff", "format", "--check")
    run(python, "-m", "mypy")
    run(python.with_name("lint-imports"), "--no-cache")
    sources = [
        path
        for folder in ("cpu", "cuda", "tests", "benchmarks")
        for path in sorted((ROOT / folder).rglob("*"))
        if path.suffix in (".cc", ".h", ".cu", ".cuh")
    ]
    run(python.with_name("clang-format"), "--dry-run", "--Werror", *sources)


def bench(*arguments: str) -> None:
    run(install("bench"), "-m", "benchmarks", *arguments)


def stress() -> None:
    if not cuda_extras() or not shutil.which("compute-sanitizer"):
        sys.exit("This needs an NVIDIA GPU, and the CUDA toolkit's compute-sanitizer on the PATH.")
    os.environ["JAX_PLATFORMS"] = "cuda,cpu"  # so that JAX fails if it cannot use the GPU
    pytest(install("test"), "-rA", "tests/runtime/test_stress.py", "--soak-calls=10000")


def sanitize() -> None:
    """It needs GCC and Linux."""
    os.environ["CXXFLAGS"] = "-fsanitize=address,undefined -fno-sanitize-recover=all"
    python = install("test", environment=ROOT / "build" / "sanitized")
    # Python itself is not instrumented, so the runtime must come first, with the C++ one it wraps.
    find = [
        [os.environ.get("CXX", "c++"), f"-print-file-name=lib{name}.so"]
        for name in ("asan", "stdc++")
    ]
    libraries = (subprocess.check_output(command, text=True).strip() for command in find)
    os.environ.update(LD_PRELOAD=" ".join(libraries), ASAN_OPTIONS="detect_leaks=0")
    run(python, "-m", "pytest", "--capture=sys", "-k", "test_cpu or native")


def package() -> None:
    """Builds the last commit as users do, and tests it on the oldest JAX."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    needs = project["dependencies"]
    oldest = next(need for need in needs if need.startswith("jax>=")).replace(">=", "==")
    with tempfile.TemporaryDirectory() as name:
        folder, extras = Path(name), ",".join(["test", *optional_extras()])
        # The wheel is made of the sdist, and that of a clone, so no untracked file can help it.
        run("git", "clone", "--quiet", ROOT, folder / "clone")
        python = create(folder / "environment")
        run(python, *PIP_INSTALL, "build")
        run(python, "-m", "build", "--outdir", folder / "dist", folder / "clone", cwd=folder)
        wheel = next(folder.glob("dist/*.whl"))
        run(python, *PIP_INSTALL, f"{wheel}[{extras}]", oldest, OLDEST_ML_DTYPES, OLDEST_NVRTC)
        run(python, "-c", CHECK_INSTALL, project["version"], cwd=folder)
        run(python, "-m", "jax_scan", cwd=folder)

        # These are the sdist's tests, with its own copy of the package out of the way.
        run("tar", "-xf", next(folder.glob("dist/*.tar.gz")), cwd=folder)
        unpacked = next(folder.glob("jax_scan-*"))
        shutil.rmtree(unpacked / "jax_scan")
        pytest(python, "--compatibility", cwd=unpacked)


def main() -> None:
    task, *arguments = [word for word in sys.argv[1:] if word != LIBRARIES] or [""]
    if task in ("test", "bench"):
        {"test": test, "bench": bench}[task](*arguments)
        return
    tasks = {own.__name__: own for own in (demo, lint, stress, sanitize, package)}
    if arguments or task not in tasks:
        sys.exit(__doc__)
    tasks[task]()


if __name__ == "__main__":
    main()
