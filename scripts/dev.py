"""Set ampkit up in .venv, if that has not been done, and run one task in it.

    python scripts/dev.py demo [key=value ...]     train the demo voice
    python scripts/dev.py test [pytest options]    run the tests
    python scripts/dev.py lint                     run ruff, mypy and the checks of imports

It needs nothing but Python 3.11 or later.
"""

import hashlib
import os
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
        run("python", "-m", "pip", "install", "--quiet", TORCH)
    run("python", "-m", "pip", "install", "--quiet", "--editable", ".[test,lint]")
    stamp.write_text(wanted)


def demo(*overrides: str) -> None:
    run("ampkit-train", "recipe=mdn_svs", *overrides, folder=Path.cwd())
    print(f"ampkit's commands and tensorboard are in {PROGRAMS}.")


def test(*options: str) -> None:
    # A process to a core beats torch's threads on models this small.
    os.environ["OMP_NUM_THREADS"] = "1"
    workers = ("--numprocesses=logical", "--maxprocesses=4", "--dist=worksteal")
    run("python", "-m", "pytest", *workers, *options)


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
    if task not in ("demo", "test", "lint"):
        sys.exit(__doc__)
    set_up()
    globals()[task](*rest)
