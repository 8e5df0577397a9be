"""`ampkit.load`, on the format-1 checkpoints in stored/."""

import logging
import os
import random
import runpy
import shutil
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from operator import attrgetter
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch

import ampkit
from ampkit import UsageError
from ampkit.cli import synthesise, train
from ampkit.precision import memory
from ampkit.precision.isolation import isolated
from tests.helpers import PINNED, ROOT, SENTENCES, write_speech
from tests.singing.songs import ust

SPEAKER, SINGER = (ROOT / "tests" / "stored" / f"{x}-1.pt" for x in ("tacotron2", "mdn_svs"))
SWITCHES = [
    *("", "cudnn.", "cuda.matmul.", "cudnn.conv.", "cudnn.rnn."),
    *("mkldnn.", "mkldnn.matmul.", "mkldnn.conv.", "mkldnn.rnn."),
]


@pytest.fixture(scope="module")
def speaker():
    return ampkit.load(SPEAKER, device="cpu")


@pytest.fixture(scope="module")
def singer():
    return ampkit.load(str(SINGER), device=torch.device("cpu"))


@pytest.fixture
def score(tmp_path):
    (tmp_path / "x.ust").write_text(ust([("も", 59, 1), ("お", 62, 1)]), "utf-8")
    return tmp_path / "x.ust"


def assert_written(path, audio, rate):
    samples, written_rate = soundfile.read(path)
    assert (audio.dtype, audio.shape, rate) == (np.float32, samples.shape, written_rate)
    assert audio.std() > 1e-3
    np.testing.assert_allclose(audio, samples, rtol=0, atol=1.01 / 2**15)


def test_speech_is_what_the_command_writes(speaker, call):
    keys = [f"run={SPEAKER}", "device=cpu", "text=No. Us?", "seed=3", "out=x.wav"]
    assert call(synthesise, *keys)[0] == 0
    assert_written("x.wav", speaker.speak("No. Us?", seed=np.int64(3)), speaker.sample_rate)
    assert not np.array_equal(speaker.speak("No", seed=1), speaker.speak("No", "anna", 2))


def test_a_song_is_what_the_command_writes(singer, call, score):
    Path("x.ust").write_text(ust([("mö", 59, 1), ("o", 62, 1)]), "cp1252")
    Path("x.table").write_text("mö m o\n", "cp1252")
    keys = ["transpose=2", "part=1", "table=x.table", "data.encoding=cp1252", "out=x.wav"]
    assert call(synthesise, f"run={SINGER}", "device=cpu", "score=x.ust", *keys)[0] == 0
    audio = singer.sing(score, transpose=2, part=1, table=Path("x.table"), encoding="cp1252")
    assert_written("x.wav", audio, singer.sample_rate)


def test_normalize_gives_the_words_that_are_spoken(speaker, caplog):
    assert speaker.normalize("A  ROSÉ; no.") == "a rose no."
    assert [x.name.split(".")[0] for x in caplog.records] == ["ampkit"] * 2
    assert np.array_equal(speaker.speak("RosÉ"), speaker.speak("rose"))


def test_each_speaker_is_listed_and_one_must_be_named(train_speech, no_previews, tmp_path):
    for name in ("anna", "ben"):
        write_speech(tmp_path / "both" / name, SENTENCES)
    train_speech("data.root=both", "features.english=true")
    voice = ampkit.load("run", "last")
    assert (voice.speakers, voice.normalize("1 rose")) == (["anna", "ben"], "one rose")
    assert not np.array_equal(voice.speak("No", "anna"), voice.speak("No", "ben"))
    with pytest.raises(UsageError, match="Choose from anna, ben"):
        voice.speak("No")


def test_mistakes_are_explained_in_pythons_terms(speaker, singer, score, tmp_path):
    cases = {
        "cannot sing": lambda: speaker.sing(score),
        "cannot speak": lambda: singer.speak("No"),
        "Give it a score": lambda: singer.normalize("No"),
        "Did you mean anna": lambda: speaker.speak("No", "ann"),
        "leave speaker out": lambda: singer.sing(score, "anna"),
        "speaker must be a name": lambda: speaker.speak("No", 0),
        "nothing to say": lambda: speaker.speak(" "),
        "at least one word": lambda: speaker.normalize("..."),
        "has `z`": lambda: speaker.normalize("zoo"),
        "text must be a str, not None": lambda: speaker.speak(None),
        "seed must be an int, not True": lambda: speaker.speak("No", seed=True),
        "seed must be from 0": lambda: speaker.speak("No", seed=-1),
        "transpose must be an int, not 0.5": lambda: singer.sing(score, transpose=0.5),
        "transpose must be from -48": lambda: singer.sing(score, transpose=49),
        "score_path must be a str or a Path": lambda: singer.sing(None),
        "cannot be read": lambda: singer.sing(tmp_path / "none.ust"),
        "has no part 2": lambda: singer.sing(score, part=2),
        "encoding must be a text encoding": lambda: singer.sing(score, encoding="klingon"),
        "with the encoding argument": lambda: singer.sing(score, encoding="ascii"),
        "run must be a str or a Path": lambda: ampkit.load(None),
        "run is empty": lambda: ampkit.load(""),
        "holds no checkpoints": lambda: ampkit.load(tmp_path),
        "no such device": lambda: ampkit.load(SINGER, device="gpu"),
        "recipe must be a Recipe class": lambda: ampkit.load(SINGER, recipe=dict),
        "Minimal neither speaks nor sings": lambda: ampkit.load(SINGER.with_name("minimal-1.pt")),
    }
    for message, mistake in cases.items():
        with pytest.raises(UsageError, match=message):
            mistake()


def global_state():
    """Read everything of the process's that a voice might change."""
    flags = [f"{x}fp32_precision" for x in SWITCHES]
    flags += ["cuda.matmul.allow_tf32", "cudnn.allow_tf32", "cudnn.benchmark", "mkldnn.enabled"]
    state = {}
    # torch refuses to read an older switch that disagrees with a newer one.
    for name in flags:
        with suppress(RuntimeError):
            state[name] = attrgetter(name)(torch.backends)
    with suppress(RuntimeError):
        state["matmul"] = torch.get_float32_matmul_precision()
    gpus = range(torch.cuda.device_count())
    generators = [torch.get_rng_state(), *map(torch.cuda.get_rng_state, gpus)]
    loggers = [logging.root, logging.getLogger("ampkit")]
    return state | {
        "torch": [bytes(x.numpy()) for x in generators],
        "numpy": repr(np.random.get_state()),
        "random": random.getstate(),
        "gpu": gpus and torch.cuda.current_device(),
        "threads": (torch.get_num_threads(), torch.get_num_interop_threads()),
        "denormals": torch.tensor(1e-39, dtype=torch.float32, device="cpu").mul(0.5).item(),
        "grad": (torch.is_grad_enabled(), torch.is_inference_mode_enabled()),
        "autocast": [torch.is_autocast_enabled(x) for x in ("cpu", "cuda")],
        "defaults": (torch.get_default_dtype(), torch.get_default_device()),
        "numpy errors": np.geterr(),
        "environment": dict(os.environ),
        "logging": [(x.level, x.propagate, list(x.handlers)) for x in loggers],
        "warnings": (list(warnings.filters), warnings.showwarning),
        "path": list(sys.path),
        "files": (Path.cwd(), sorted(Path.cwd().rglob("*"))),
    }


@contextmanager
def unchanged():
    before = global_state()
    yield
    assert [name for name, now in global_state().items() if before.pop(name, None) != now] == []
    assert before == {}


def reset_precision():
    torch.backends.fp32_precision = "none"
    torch.set_float32_matmul_precision("highest")
    torch.backends.cudnn.allow_tf32 = True
    torch.backends.cuda.matmul.fp32_precision = torch.backends.mkldnn.matmul.fp32_precision = "none"


def in_a_training_loop(stack):
    torch.set_float32_matmul_precision("medium")
    stack.enter_context(torch.autocast("cuda" if torch.cuda.is_available() else "cpu"))
    stack.enter_context(torch.autocast("cpu"))


def with_other_defaults(stack):
    torch.backends.fp32_precision = "tf32"
    stack.callback(torch.set_default_dtype, torch.float32)
    torch.set_default_dtype(torch.float64)
    for context in (torch.device("meta"), torch.inference_mode(), np.errstate(all="raise")):
        stack.enter_context(context)


def with_the_older_switch(stack):
    torch.backends.cuda.matmul.allow_tf32 = True


def test_a_voice_and_its_caller_do_not_affect_each_other(device, score, capfd, monkeypatch):
    monkeypatch.chdir(score.parent)
    tunings = []
    monkeypatch.setattr(
        memory, "_GLIBC", type("Glibc", (), {"mallopt": lambda *x: tunings.append(x)})
    )
    # The last GPU, so that it is not the current one if there are several.
    place = f"cuda:{torch.cuda.device_count() - 1}" if device.type == "cuda" else "cpu"

    def sounds():
        with unchanged():
            speaker, singer = (ampkit.load(run, device=place) for run in (SPEAKER, SINGER))
        with unchanged():
            speech = speaker.speak("No", seed=1)
        with unchanged(), pytest.raises(UsageError):
            speaker.speak("zoo")
        with unchanged():
            song = singer.sing(score)
        assert speaker.device == torch.device(place)
        return np.concatenate([speech, song])

    usual = sounds()
    for seed, caller in enumerate([in_a_training_loop, with_other_defaults, with_the_older_switch]):
        with ExitStack() as stack:
            stack.callback(reset_precision)
            torch.manual_seed(seed + 1)
            caller(stack)
            assert np.array_equal(sounds(), usual), caller.__name__
    assert (capfd.readouterr().out, tunings) == ("", [])


def test_an_inherited_precision_is_overridden_and_then_inherited_again():
    """Only a CPU with bf16 hardware would show this in the sound."""
    mkldnn = torch.backends.mkldnn
    with mkldnn.flags(enabled=True, allow_tf32=None, fp32_precision="bf16"):
        with isolated(torch.device("cpu"), 0):
            assert {x.fp32_precision for x in (mkldnn.matmul, mkldnn.conv, mkldnn.rnn)} == {"ieee"}
        assert mkldnn.conv.fp32_precision == "bf16"
    assert mkldnn.conv.fp32_precision == "none"


def test_threads_get_the_sound_of_their_own_seed(speaker):
    alone = [speaker.speak("No", seed=seed) for seed in range(2)]
    with unchanged(), ThreadPoolExecutor(2) as pool:
        together = list(pool.map(lambda seed: speaker.speak("No", seed=seed), range(2)))
    assert all(map(np.array_equal, alone, together))


FIRST_USE = """
import sys
sys.modules.update(hydra=None, omegaconf=None)
import logging, os, random, warnings
import numpy, torch

def state():
    generators = random.getstate(), repr(numpy.random.get_state()), torch.get_rng_state().tolist()
    handlers = [*logging.root.handlers, *logging.getLogger("ampkit").handlers]
    return *generators, handlers, dict(os.environ), list(warnings.filters), list(sys.path)

before = state()
import ampkit
ampkit.load(sys.argv[1]).speak("No")
ampkit.load(sys.argv[2]).sing(sys.argv[3])
assert [old == new for old, new in zip(before, state())] == [True] * len(before)
assert not {"matplotlib", "tensorboard"} & sys.modules.keys()
"""


def test_the_first_use_needs_no_hydra_and_its_imports_leave_no_trace(songs, tmp_path):
    # Leave out what this process's own imports have set.
    kept = {x: os.environ[x] for x in ("PATH", "SYSTEMROOT") if x in os.environ}
    folders = dict.fromkeys(("HOME", "USERPROFILE", "TMPDIR"), str(tmp_path))
    program = [sys.executable, "-c", FIRST_USE, SPEAKER, SINGER, songs / "a.musicxml"]
    environment = kept | folders | {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"}
    result = subprocess.run(program, capture_output=True, text=True, cwd=tmp_path, env=environment)
    assert (result.returncode, result.stdout, list(tmp_path.iterdir())) == (0, "", []), (
        result.stderr
    )


OWN = """
import random
import numpy as np
import torch
from ampkit import Synthesiser
from ampkit.recipes.minimal import Minimal


class Hummer(Minimal):
    def __init__(self, config, prepared):
        super().__init__(config, prepared)
        self.speakers = torch.nn.Dropout()  # A recipe is free to use a name that Voice has.

    def make_synthesiser(self):
        return Synthesiser(sample_rate=8000, speakers=["lo"], speak=self.speak, sing=self.sing)

    def speak(self, request):
        assert not (self.speakers.training or torch.is_grad_enabled())
        flawed = {"stereo": torch.zeros(2, 9), "nan": torch.zeros(9) / 0, "nothing": None}
        noise = 9 * torch.randn(80) + np.random.rand() + random.random()
        return flawed.get(request.text, noise)

    def sing(self, request):
        from a_hummers_level import LEVEL

        return np.linspace(0, LEVEL, request.transpose * len(request.speaker))
"""


def test_a_users_recipe_speaks_and_sings_through_one_hook(call, tmp_path, monkeypatch):
    (tmp_path / "code").mkdir()
    Path("code/a_hummer.py").write_text(OWN)
    Path("code/a_hummers_level.py").write_text("LEVEL = 0.5")
    recipe = "code/a_hummer.py:Hummer"
    with monkeypatch.context() as patch:
        patch.setattr(sys, "path", [*sys.path])
        assert call(train, f"recipe={recipe}", *PINNED, "train.max_steps=1")[0] == 0
    with pytest.raises(UsageError, match="never loaded unless you name it"):
        ampkit.load("run")
    shutil.copy("code/a_hummer.py", "script.py")
    by_class = ampkit.load("run", recipe=runpy.run_path("script.py")["Hummer"])
    with unchanged():
        voice = ampkit.load("run", recipe=recipe)
        speech = voice.speak("Hi", seed=2**40)
    song = voice.sing("x.ust", transpose=4)
    assert (abs(speech).max(), song.shape, song[-1], voice.normalize("Hi")) == (1, (8,), 0.5, "Hi")
    random.random(), np.random.rand(), torch.rand(1)
    assert np.array_equal(by_class.speak("Hi", seed=2**40), speech)
    for text, message in {"stereo": r"\(2, 9\)", "nan": "NaN", "nothing": "returns None"}.items():
        with pytest.raises(UsageError, match=message):
            voice.speak(text)

    def write(*keys):
        return call(synthesise, *keys, usual=["run=run", f"recipe={recipe}", "out=x.wav"])

    for keys, audio in {
        ("text=Hi", f"seed={2**40}"): speech,
        ("score=x", "transpose=4"): song,
    }.items():
        assert write(*keys)[0] == 0
        assert_written("x.wav", audio, 8000)
    Path("x.wav").write_text("mine")
    for keys, message in {
        (): "Give either text",
        ("text=Hi",): "x.wav",
        ("text=Hi", "out=x.npy"): "must end in .wav",
        ("text=Hi", "out=y.wav", "transpose=1"): "are for a score",
        ("score=x", "figure=x.png"): "figure needs a synthesise method",
    }.items():
        status, output = write(*keys)
        assert (status, message in output) == (2, True)
