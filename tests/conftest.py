import shutil
from pathlib import Path

import pytest
import torch
from hypothesis import settings

from ampkit.singing.demo import write_song

settings.register_profile("ampkit", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("ampkit")

_NO_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=_NO_GPU)])
def device(request):
    return torch.device(request.param)


@pytest.fixture(scope="session")
def cache(tmp_path_factory):
    """One feature cache for all tests, so that each recording is analysed once."""
    return tmp_path_factory.mktemp("cache")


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
def shared():
    """Real corpora, which are not part of the repository."""
    folder = Path(__file__).resolve().parents[2] / "shared"
    if not (folder / "corpora").is_dir():
        pytest.skip("needs the real corpora in ../shared")
    return folder
