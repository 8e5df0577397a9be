import re
import shutil

import pytest
import torch

from ampkit.cli import replay
from tests.helpers import SENTENCES, summary, write_speech

pytestmark = pytest.mark.usefixtures("no_previews")


@pytest.fixture
def incidents(train_speech, tmp_path):
    """A skip and a rescue, from a run whose folder, corpus and cache are then deleted."""
    root = write_speech(tmp_path / "corpus", SENTENCES | {"demo03": "A nose."})
    usual = [f"data.root={root}", "data.cache=cache", "data.valid=a", "train.max_steps=6"]
    usual += ["model.r=16", "model.ddc=false"]  # Few operations to trace.
    status, output = train_speech("debug=faults", *usual)
    assert (status, summary(tmp_path / "run")["precision"]) == (0, "fp16")
    assert "Replaying the first incident" in output
    found = {}
    for fate in ("skipped", "rescued"):
        path = re.search(rf"(?s)was {fate}.*?incident=(\S+)", output)[1]
        found[fate] = shutil.copy(path, tmp_path / f"{fate}.pt")
    for folder in ("run", "corpus", "cache"):
        shutil.rmtree(tmp_path / folder)
    return found


def test_an_incident_is_reproduced_from_its_file_alone_and_a_remedy_can_be_tried(incidents, call):
    def now(fate, *arguments):
        status, output = call(replay, f"incident={incidents[fate]}", "device=cpu", *arguments)
        assert status == 0
        return output.split("Now, in")

    for fate in incidents:
        then, again = (re.findall(r"(?:Where|What|Terms): .*", part) for part in now(fate))
        assert (len(then), then) == (3, again)
    assert "was skipped" in now("skipped", "precision=fp32")[1]
    remedy = re.search(r"Remedy: +(\S+)", now("rescued")[1])[1]
    for cure in ("precision=bf16", remedy):
        assert "The step is sound" in now("rescued", cure)[1]
    path = incidents["skipped"]
    torch.save(torch.load(path, weights_only=True) | {"device": "cuda"}, path)
    assert "the random numbers differ" in now("skipped", "precision=fp32")[0]


def test_a_checkpoint_is_not_taken_for_an_incident(call, train_speech):
    train_speech()
    status, output = call(replay, "incident=run/checkpoints/last.pt")
    assert (status, "is not an ampkit incident" in output) == (2, True)


def test_a_singing_incident_needs_none_of_its_phrase_objects(train, corpus, call, tmp_path):
    for path in list(corpus.glob("a.*")):
        path.rename(path.with_stem("demo03"))
    status, output = train(
        "debug=faults", f"data.root={corpus}", "data.valid=b", "train.max_steps=6"
    )
    assert (status, "data.exclude=demo03\n" in output) == (0, True)
    shutil.rmtree(corpus)
    for path in (tmp_path / "run" / "incidents").iterdir():
        assert "Where:" in call(replay, f"incident={path}")[1].split("Now, in")[1]
