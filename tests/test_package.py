import subprocess
import sys
import tomllib
from importlib import metadata

from packaging.requirements import Requirement
from reported_faults import compare

import ampkit
from tests.helpers import ROOT, blocks


def test_every_package_is_listed_for_the_wheel():
    """One that is not would import from a checkout, and be missing once installed."""
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    sources = (path for top in ("ampkit", "conf", "recipes") for path in (ROOT / top).rglob("*.py"))
    folders = {".".join(path.parent.relative_to(ROOT).parts) for path in sources}
    assert {f"ampkit.{name}".replace("ampkit.ampkit", "ampkit") for name in folders} == set(listed)


def test_every_public_name_loads():
    assert [getattr(ampkit, name).__name__ for name in ampkit.__all__] == ampkit.__all__


def test_the_docs_own_loop_runs_with_nothing_but_torch_installed(tmp_path):
    """The path has torch, what torch itself requires, and ampkit's source. No site-packages."""
    wanted, seen = ["torch"], set()
    while wanted:
        package = metadata.distribution(wanted.pop())
        tops = {file.parts[0] for file in package.files} - {"..", "__pycache__"} - seen
        for top in tops:
            (tmp_path / top).symlink_to(package.locate_file(top))
        needs = map(Requirement, package.requires or []) if tops else []
        wanted += [x.name for x in needs if not x.marker or x.marker.evaluate({"extra": ""})]
        seen |= tops
    (tmp_path / "ampkit").symlink_to(ROOT / "ampkit")
    assert not seen & {"numpy", "hydra", "chardet"}
    loop = next(x for x in blocks(ROOT / "docs" / "own-model.md", "python") if "StepGuard" in x)
    fault = "assert guard.step(lambda: mdn_nll(*model(1e5 * x), y).mean()).diagnosis"
    program = [sys.executable, "-S", "-E", "-c", f"{loop}\n{fault}"]
    result = subprocess.run(program, capture_output=True, text=True, cwd=tmp_path)
    assert result.returncode == 0, result.stderr


def test_the_reported_faults_are_all_handled():
    rows = compare()
    assert len(rows) >= 7
    assert [row.fault for row in rows if not row.ours.right] == []
