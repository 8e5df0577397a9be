"""Set ampkit up in .venv, if that has not been done, and run one task in it.

    python scripts/dev.py demo [key=value ...]     train the demo voice
    python scripts/dev.py test [pytest options]    run the tests
    python scripts/dev.py test-slow [options]      run the slow tests that `test` leaves out
    python scripts/dev.py test-cuda [options]      run the CUDA tests on a simulated device
    python scripts/dev.py lint                     run ruff, mypy and the checks of imports

It needs nothing but Python 3.11 or later.
"""

import hashlib
import os
import re
import shutil
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
VENV = ROOT / ".venv"
PROGRAMS = VENV / ("Scripts" if os.name == "nt" else "bin")
# The release that the documented figures were measured with. The package allows 2.11 and later.
TORCH = "torch==2.13.0"


def run(program: str, *arguments: str, folder: Path = ROOT) -> None:
    if status := subprocess.run([PROGRAMS / program, *arguments], cwd=folder).returncode:
        sys.exit(status)


def set_up() -> None:
    stamp = VENV / "installed"
    wanted = hashlib.sha256((ROOT / "pyproject.toml").read_bytes() + bytes(ROOT)).hexdigest()
    if stamp.exists() and stamp.read_text() == wanted:
        return
    print(f"Installing into {VENV}. This takes a few minutes, once.", flush=True)
    if not shutil.which("pip", path=PROGRAMS):
        venv.create(VENV, with_pip=True, symlinks=os.name != "nt")
    if not shutil.which("torchrun", path=PROGRAMS):  # A build that the user chose is kept.
        run("python", "-m", "pip", "install", "--quiet", TORCH, *torch_index(_gpus(), sys.platform))
    run("python", "-m", "pip", "install", "--quiet", "--editable", ".[test,lint]")
    stamp.write_text(wanted)


def torch_index(gpus: str, platform: str) -> list[str]:
    """Return pip's options for a torch that can use `gpus`, as nvidia-smi lists them.

    PyPI's torch has no CUDA on Windows. On Linux it has CUDA 13, which needs a driver of 580 or
    later, and a compute capability of 7.5 or more.
    """
    found = [(float(x), int(y)) for x, y in re.findall(r"(\d+\.\d+), (\d+)\.", gpus)]
    if not found:
        return []
    recent = all(capability >= 7.5 and driver >= 580 for capability, driver in found)
    # CUDA 12.6 has no kernels for capability 10 and up. Those GPUs need a newer driver instead.
    build = "cu130" if recent or max(found)[0] >= 10 else "cu126"
    if build == "cu130" and platform == "linux":
        return []
    return ["--index-url", f"https://download.pytorch.org/whl/{build}"]


def _gpus() -> str:
    if not shutil.which("nvidia-smi"):
        return ""
    query = ["nvidia-smi", "--query-gpu=compute_cap,driver_version", "--format=csv,noheader"]
    return subprocess.run(query, capture_output=True, text=True).stdout


def demo(*overrides: str) -> None:
    run("ampkit-train", "recipe=mdn_svs", *overrides, folder=Path.cwd())
    print(f"ampkit's commands and tensorboard are in {PROGRAMS}.")


def test(*options: str) -> None:
    # A process to a core beats torch's threads on models this small.
    os.environ["OMP_NUM_THREADS"] = "1"
    workers = ("--numprocesses=logical", "--maxprocesses=4", "--dist=worksteal")
    run("python", "-m", "pytest", *workers, "-m", "not slow", *options)


def test_slow(*options: str) -> None:
    test("-m", "slow", *options)


def test_cuda(*options: str) -> None:
    if sys.platform != "linux" or not shutil.which("g++"):
        sys.exit("The simulated CUDA device needs Linux and g++.")
    # The simulated device cannot run torch.compile.
    test("-p", "tests.cuda.simulator", "-k", "cuda and not compiled", *options)


def lint() -> None:
    run("ruff", "check", ".")
    run("ruff", "format", "--check", ".")
    run("python", "scripts/checks/private_names.py")
    # Neither tool can follow recipes/ into the package, so they get the tree as it is installed.
    with tempfile.TemporaryDirectory() as name:
        stage = Path(name)
        for source in ("ampkit", "conf", "recipes", "scripts"):
            parent = stage / "ampkit" if source in ("conf", "recipes") else stage
            shutil.copytree(ROOT / source, parent / source)
        shutil.copy(ROOT / "pyproject.toml", stage)
        run("mypy", f"--cache-dir={ROOT / '.mypy_cache'}", "ampkit", "scripts", folder=stage)
        run("lint-imports", "--no-cache", folder=stage)


if __name__ == "__main__":
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit(f"ampkit needs Python 3.11 or later, and this is {sys.version.split()[0]}.")
    task, *rest = sys.argv[1:] or [""]
    if task not in ("demo", "test", "test-slow", "test-cuda", "lint"):
        sys.exit(__doc__)
    set_up()
    globals()[task.replace("-", "_")](*rest)
