import functools
import gc
import os
import shutil
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import settings

from ampkit.cli import train as train_command
from ampkit.singing.corpus.demo import write_song
from tests.helpers import PINNED, SENTENCES, TINY, TINY_SPEECH, write_speech

settings.register_profile("ampkit", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("ampkit")

os.environ["TYPEGUARD_DISABLE"] = "1"  # typeguard would spend seconds on importing inflect.
os.environ["HF_HUB_OFFLINE"] = "1"
gc.set_threshold(50_000)  # Walking torch's objects would take a tenth of the time.

_NO_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
    torch.distributions.Distribution.set_default_validate_args(True)  # torch.compile turns it off.


@pytest.fixture(autouse=True)
def _without_frameworks_leftovers():
    """Accelerate and Lightning keep settings in the process and in the environment."""
    before = os.environ.copy()
    yield
    for name in os.environ.keys() - before.keys():
        if name.startswith(("ACCELERATE_", "PL_")):
            del os.environ[name]
    state = sys.modules.get("accelerate.state")
    if state:
        state.AcceleratorState._reset_state(reset_partial_state=True)
        state.GradientState._reset_state()


@pytest.fixture(autouse=True, scope="session")
def _own_state_folder(tmp_path_factory):
    """The record of what the commands wrote stays out of the user's home, on Linux."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        yield


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=_NO_GPU)])
def device(request):
    return torch.device(request.param)


@pytest.fixture(scope="session")
def cache(tmp_path_factory):
    """One feature cache for all tests, so that each recording is analysed once."""
    return tmp_path_factory.mktemp("cache")


@pytest.fixture(autouse=True)
def _without_earlier_results(cache):
    """The index knows when the source has changed, but not when a test has patched it."""
    for index in cache.glob("index-*"):
        shutil.rmtree(index)


@pytest.fixture(scope="session")
def songs(tmp_path_factory):
    """Three four-second songs, a, b and c. Do not change them: use `corpus`."""
    folder = tmp_path_factory.mktemp("songs")
    for seed, name in enumerate("abc"):
        write_song(folder / name, seed=seed, phrases=1)
    return folder


@pytest.fixture
def corpus(songs, tmp_path):
    return Path(shutil.copytree(songs, tmp_path / "corpus"))


@pytest.fixture(scope="session")
def sentences(tmp_path_factory):
    """Five short sentences in LJSpeech's format. Do not change them: use `speech`."""
    return write_speech(tmp_path_factory.mktemp("speech") / "anna", SENTENCES)


@pytest.fixture
def speech(sentences, tmp_path):
    return Path(shutil.copytree(sentences, tmp_path / "anna"))


@pytest.fixture
def call(tmp_path, monkeypatch, capsys):
    """Call a command in `tmp_path`, adding what is `usual`. Returns its status and output."""
    monkeypatch.chdir(tmp_path)

    def run(command, *arguments, usual=(), bare=False):
        keys = {argument.split("=")[0] for argument in arguments}
        kept = [x for x in usual if not bare and x.split("=")[0] not in keys]
        return command.main([*kept, *arguments]), "".join(capsys.readouterr())

    return run


@pytest.fixture
def train(call, songs, cache):
    """Call `ampkit-train` on a tiny singing voice."""
    usual = ["recipe=mdn_svs", f"data.root={songs}", f"data.cache={cache}", *TINY, *PINNED]
    return functools.partial(call, train_command, usual=usual)


@pytest.fixture
def train_speech(call, sentences, cache):
    """Call `ampkit-train` on a tiny speaking voice."""
    usual = ["recipe=tacotron2", f"data.root={sentences}", f"data.cache={cache}", *PINNED]
    return functools.partial(call, train_command, usual=[*usual, *TINY_SPEECH, "train.max_steps=1"])


@pytest.fixture
def no_previews(monkeypatch):
    """Pictures and sound take most of a tiny run's time."""
    for recipe in ("mdn_svs", "tacotron2", "vocoder"):
        monkeypatch.setattr(f"ampkit.recipes.{recipe}.recipe.preview", lambda *_, **__: None)


@pytest.fixture(scope="session")
def shared():
    """Real corpora, which are not part of the repository."""
    folder = Path(__file__).resolve().parents[2] / "shared"
    if not (folder / "corpora").is_dir():
        pytest.skip("needs the real corpora in ../shared")
    return folder
