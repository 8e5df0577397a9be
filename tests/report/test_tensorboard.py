import io
import math
import time

import numpy as np
import pytest
import soundfile
import torch
from matplotlib.figure import Figure
from matplotlib.image import imread

from ampkit import TensorBoardLogger
from ampkit.report.figures import heatmaps
from tests.helpers import DTYPES, events


@pytest.fixture
def log(tmp_path):
    logger = TensorBoardLogger(tmp_path)
    yield logger
    logger.close()


def has_colour(image_event, colour):
    pixels = imread(io.BytesIO(image_event.encoded_image_string))[..., :3]
    return bool((pixels == colour).all(-1).any())


@pytest.mark.parametrize("dtype", DTYPES[1:])
def test_half_alignments_are_drawn_and_one_nan_shows(log, tmp_path, device, dtype):
    alignment = torch.rand(40, 3000, dtype=dtype, device=device)
    log.alignment("attention", alignment.clone().requires_grad_(), 1)
    alignment[3, 1001], alignment[20, 2000] = math.nan, math.inf
    log.alignment("attention", alignment, 2)
    log.close()
    clean, broken = events(tmp_path).Images("attention")
    for colour in ((1, 0, 0), (1, 0, 1)):
        assert (has_colour(clean, colour), has_colour(broken, colour)) == (False, True)


def test_arrays_of_any_kind_are_drawn(log, tmp_path):
    arrays = [np.ones((4, 5), np.float16), np.full((4, 5), np.nan), torch.ones(1, 4, 5), [[1, 2]]]
    for step, array in enumerate(arrays):
        log.spectrogram("mel", array, step)
    log.close()
    assert [image.step for image in events(tmp_path).Images("mel")] == [0, 1, 2, 3]


def test_bf16_does_not_pass_through_fp16(log, tmp_path):
    values = torch.tensor([1e5, 1e-9], dtype=torch.bfloat16)
    for step, value in enumerate(values):
        log.scalar("a tag/kept as given", value, step)
    log.histogram("weights", values, 0)
    log.close()
    assert [e.value for e in events(tmp_path).Scalars("a tag/kept as given")] == values.tolist()
    assert events(tmp_path).Histograms("weights")[0].histogram_value.max == values[0].item()


def test_a_histogram_counts_what_it_leaves_out(log, tmp_path):
    log.histogram("h", torch.tensor([1e38, 1e38, math.nan, -math.inf]), 0)
    log.close()
    assert sum(events(tmp_path).Histograms("h")[0].histogram_value.bucket) == 2
    assert events(tmp_path).Scalars("h/non_finite")[0].value == 2


def test_audio_is_mixed_down_and_not_clipped(log, tmp_path, caplog):
    stereo = torch.tensor([[4.0, 2.0, math.nan, -4.0]] * 2, dtype=torch.bfloat16)
    log.audio("voice", stereo, 0, 16000)
    log.close()
    wave, rate = soundfile.read(io.BytesIO(events(tmp_path).Audio("voice")[0].encoded_audio_string))
    assert (wave.tolist(), rate) == (pytest.approx([1, 0.5, 0, -1], abs=1e-3), 16000)
    assert "2 samples are NaN or inf" in caplog.text


def test_reopening_a_folder_keeps_its_history_unless_told_otherwise(tmp_path):
    for steps, options in (((0, 1), {}), ((2, 3), {}), ((3, 4), {"purge_step": 3})):
        log = TensorBoardLogger(tmp_path, **options)
        for step in steps:
            log.scalar("loss", 1.0, step)
        log.close()
        time.sleep(1)  # Event files are read in the order of their names, which hold the second.
    assert [event.step for event in events(tmp_path).Scalars("loss")] == [0, 1, 2, 3, 4]


def test_pcm_complex_and_ragged_values(log, tmp_path):
    log.audio("voice", np.full(4, 2**14, np.int16), 0, torch.tensor(8000))
    log.scalar("bin", torch.tensor(3 + 4j), 0)
    log.histogram("weights", [torch.ones(2, 2), torch.ones(3)], 0)
    log.close()
    wave, _ = soundfile.read(io.BytesIO(events(tmp_path).Audio("voice")[0].encoded_audio_string))
    assert wave[0] == pytest.approx(0.5, abs=1e-3)
    assert events(tmp_path).Scalars("bin")[0].value == 5
    assert events(tmp_path).Histograms("weights")[0].histogram_value.num == 7


def test_nothing_ends_the_run_and_each_tag_warns_once(log, tmp_path, caplog):
    unparsable = Figure()
    unparsable.suptitle(r"$\nonsense$")
    for step in range(2):
        log.scalar("scalar", "text", step)
        log.histogram("histogram", torch.empty(0), step)
        log.spectrogram("spectrogram", torch.ones(2, 3, 4), step)
        log.alignment("alignment", None, step)
        log.audio("audio", [], step, 16000)
        log.figure("figure", unparsable, step)
    log.text("note", "still here", 0)
    log.close()
    assert len(caplog.records) == 6
    assert events(tmp_path).Tags()["tensors"] == ["note/text_summary"]


def test_a_narrow_panel_does_not_crop_a_wide_one():
    figure = heatmaps({"real": torch.rand(4, 300), "free": torch.rand(4, 12)}, xlabel="", ylabel="")
    assert figure.axes[0].get_xlim() == (-0.5, 299.5)
