"""A real TensorBoard on loopback, seen through headless Chromium."""

import json
import shutil
import urllib.request
from urllib.parse import urlencode

import pytest
from dashboard import browser, serving, wait_for

from ampkit.cli import train
from ampkit.report.tensorboard import LEARNING, PRECISION, SOUND
from tests.helpers import PINNED, TINY, logged

JOBS = ["0_optimizer.lr-0.001", "1_optimizer.lr-0.003"]


@pytest.fixture(scope="module")
def sweep(tmp_path_factory, songs, cache):
    """Two jobs. The first is reset to step 2, as after a kill, and resumed with a new rate."""
    root = tmp_path_factory.mktemp("sweep")
    steps = ["train.log_every=1", "train.checkpoint_every=2", "train.validate_every=2"]
    corpus = ["recipe=mdn_svs", f"data.root={songs}", f"data.cache={cache}", *TINY, *PINNED[:2]]
    both = [f"run={root}", "optimizer.lr=0.001,0.003", "train.max_steps=4", "--multirun"]
    assert train.main([*corpus, *steps, *both]) == 0
    checkpoints = root / JOBS[0] / "checkpoints"
    shutil.copy(checkpoints / "step-00000002.pt", checkpoints / "last.pt")
    assert train.main([f"run={root / JOBS[0]}", "train.max_steps=6", "optimizer.lr=0.002"]) == 0
    return root


@pytest.mark.parametrize("loader", ["auto", "false"])
@pytest.mark.slow
def test_tensorboard_shows_the_three_questions_each_curve_once_and_the_sweep(sweep, loader):
    with serving(sweep, f"--load_fast={loader}") as address:
        expected = logged(sweep / JOBS[0], "train/loss")
        query = urlencode({"run": f"{JOBS[0]}/tensorboard", "tag": f"{LEARNING}/training loss"})
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

        def curve():
            points = json.load(direct.open(f"{address}data/plugin/scalars/scalars?{query}"))
            return points if points[-1][1] == 6 else None

        points = wait_for(curve)
        assert [step for _, step, _ in points] == list(expected) == [1, 2, 3, 4, 5, 6]
        assert [value for *_, value in points] == pytest.approx(list(expected.values()))
        if loader == "auto":
            look_at(address)


def look_at(address):
    if not shutil.which("chromedriver"):
        pytest.skip("needs chromium and chromedriver")
    with browser(height=2200) as page:  # TensorBoard draws only the cards that are in view.
        page.open(address, "timeseries")
        assert page.texts(".group-title", at_least=4)[1:4] == [LEARNING, PRECISION, SOUND]
        assert shows(page, "scalar-card .tag", "validation mcd_db", "steps skipped", "rollbacks")
        page.open(address, "audio")
        assert len(page.texts("tf-audio-loader", at_least=4)) == 4
        page.open(address, "custom_scalars")
        assert len(page.texts("tf-custom-scalar-multi-line-chart-card", at_least=5)) == 5
        page.open(address, "hparams")
        assert shows(page, "vaadin-grid-cell-content", "validation mcd_db", "0.0030000", *JOBS)


def shows(page, selector, *wanted):
    return wait_for(lambda: all(x in " ".join(page.texts(selector)) for x in wanted))
