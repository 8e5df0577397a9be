import struct

import numpy as np
import pytest
import soundfile

from ampkit.audio.io import probe, read_audio
from ampkit.audio.levels import measure_levels
from ampkit.errors import BadFile

RATE = 16_000
TIME = np.arange(2 * RATE) / RATE
TONE = 0.5 * np.sin(2 * np.pi * 220 * TIME)
NOISE = np.random.default_rng(0).normal(0, 0.1, len(TIME))
FORMATS = {
    "x.wav": {},
    "big.wav": {"endian": "BIG"},
    "extended.wav": {"format": "WAVEX", "subtype": "PCM_24"},
    "x.rf64": {},
    "x.w64": {},
    "x.aiff": {},
    "x.caf": {},
    "x.au": {},
    "x.sph": {"format": "NIST"},
    "x.voc": {},
    "x.svx": {},
    "x.flac": {},
    "x.ogg": {},
    "x.opus": {"format": "OGG", "subtype": "OPUS"},
    "x.mp3": {},
}


def saved(path, samples, rate=RATE, **options):
    soundfile.write(path, samples, rate, **options)
    return path


def causes(path):
    return [problem.cause for problem in measure_levels(path).flaws(path)]


def patch(path, offset, raw):
    content = bytearray(path.read_bytes())
    content[offset : offset + len(raw)] = raw
    path.write_bytes(content)


@pytest.mark.parametrize("name", FORMATS)
def test_every_container_is_read_whole_and_is_named_once_it_is_cut_short(tmp_path, name):
    path = saved(tmp_path / name, TONE + NOISE, **FORMATS[name])
    assert np.corrcoef(read_audio(path, RATE), TONE)[0, 1] > 0.9
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 6 // 10])
    with pytest.raises(BadFile, match="is cut short"):
        read_audio(path, RATE)


@pytest.mark.parametrize("size", [0, 0x7FFF_F000, 0x8000_0000, 0xFFFF_FFFF, 2 * len(TONE) + 36])
def test_a_wav_whose_header_gives_no_true_length_is_read_and_left_as_it_is(tmp_path, size):
    path = saved(tmp_path / "x.wav", TONE)
    patch(path, 4, struct.pack("<I", size))
    patch(path, 40, struct.pack("<I", size))
    before = path.read_bytes()
    assert read_audio(path, RATE) == pytest.approx(TONE, abs=1e-4)
    assert path.read_bytes() == before


def test_a_flac_of_unknown_length_is_read(tmp_path):
    path = saved(tmp_path / "x.flac", TONE)
    patch(path, 22, bytes(4))
    assert probe(path).seconds == 2
    assert read_audio(path, RATE, (1.5, None)) == pytest.approx(TONE[-RATE // 2 :], abs=1e-4)


@pytest.mark.parametrize("rate", [16_000, 44_100])
@pytest.mark.parametrize("channels", [1, 2])
def test_an_mp3_of_varying_bit_rate_is_read_to_its_end_with_no_xing_frame(tmp_path, rate, channels):
    samples = np.tile(np.concatenate([NOISE, TONE, TONE]), (channels, 1)).T
    path = saved(tmp_path / "x.mp3", samples, rate)
    raw = path.read_bytes()
    path.write_bytes(raw[raw.index(raw[:2], 100) :])
    assert soundfile.info(path).frames < 0.9 * len(samples)
    assert 0 <= len(read_audio(path, rate)) - len(samples) < 3000


def test_a_wav_with_more_audio_than_its_header_counts_is_named_but_tags_are_no_audio(tmp_path):
    path = saved(tmp_path / "x.wav", TONE)
    whole = path.read_bytes()
    picture = NOISE.tobytes()
    for tail in (
        b"LIST" + struct.pack("<I", len(picture)) + picture,
        b"ID3" + picture,
        bytes(10**5),
    ):
        path.write_bytes(whole + tail)
        assert probe(path).seconds == 2
    path.write_bytes(whole)
    patch(path, 40, struct.pack("<I", len(TONE)))
    with pytest.raises(BadFile, match="counts only 50% of its audio"):
        probe(path)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a b.m4a", b"\0\0\0 ftypM4A ", r"\.m4a format.*`ffmpeg -i '.*a b.m4a' '.*a b.wav'`"),
        ("x.wma", b"anything at all", r"\.wma format.*ffmpeg -i"),
        ("x.wav", b"\x1aE\xdf\xa3" + bytes(40), "Rename it to x.webm, and convert it"),
        ("x.wav", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("x.wav", b"", "is empty"),
    ],
)
def test_a_file_that_cannot_be_read_is_named_with_its_remedy(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(BadFile, match=message):
        probe(tmp_path / name)


def test_a_header_alone_is_not_taken_for_a_short_recording(tmp_path):
    with pytest.raises(BadFile, match="no audio"):
        probe(saved(tmp_path / "x.wav", TONE[:0]))


@pytest.mark.parametrize("gain", [1.0, 0.5])
def test_of_channels_that_cancel_the_louder_is_used(tmp_path, gain):
    path = saved(tmp_path / "x.wav", np.stack([NOISE / 1000 - 0.99 * gain * TONE, TONE], 1))
    assert read_audio(path, RATE) == pytest.approx(TONE, abs=1e-4)
    assert causes(path) == ["has channels that cancel each other when they are mixed"]


@pytest.mark.parametrize("other", [TONE, NOISE, 0 * TONE])
def test_other_channels_are_mixed(tmp_path, other):
    path = saved(tmp_path / "x.wav", np.stack([TONE, other], 1))
    assert read_audio(path, RATE) == pytest.approx((TONE + other) / 2, abs=1e-4)
    assert causes(path) == []


def test_loudness_is_judged_after_the_mix(tmp_path):
    assert causes(saved(tmp_path / "x.wav", TONE / 40)) == []
    channels = np.stack([TONE / 40, 0 * TONE], 1)
    assert "nearly silent" in causes(saved(tmp_path / "x.wav", channels))[0]


@pytest.mark.parametrize("peak", [1.0, 1.4, 32_767])
def test_float_audio_past_full_scale_is_scaled_and_is_clipped_only_if_it_is_flat(tmp_path, peak):
    path = saved(tmp_path / "x.wav", 2 * peak * TONE, subtype="FLOAT")
    assert read_audio(path, RATE) == pytest.approx(2 * TONE, abs=1e-4)
    assert causes(path) == []
    saved(path, (4 * peak * TONE).clip(-peak, peak), subtype="FLOAT")
    assert "is clipped" in causes(path)[0]


@pytest.mark.parametrize(
    ("name", "seconds"), [("a0002", 3.755), ("a0003", 3.205), ("a0004", 2.505), ("a0005", None)]
)
def test_real_speech_with_damaged_headers(shared, name, seconds):
    path = shared / "inputs" / "speech" / "wav-header" / "wavs" / f"arctic_{name}.wav"
    if seconds:
        assert probe(path).seconds == pytest.approx(seconds, abs=0.001)
    else:
        with pytest.raises(BadFile, match="cut short: it has 60%"):
            probe(path)


def test_floats_on_the_scale_of_integers_are_not_clipped(tmp_path):
    samples = np.round(32768 * TONE)
    samples[1000:9000] = np.repeat([20, 40], 4).tolist() * 1000  # Quiet sound has flat steps.
    assert causes(saved(tmp_path / "x.wav", samples, subtype="FLOAT")) == []


@pytest.mark.parametrize("name", ["x.mp3", "x.ogg"])
def test_files_that_were_joined_are_not_read_as_their_first(tmp_path, name):
    path = tmp_path / name
    parts = [saved(path, x).read_bytes() for x in (TONE, np.tile(NOISE, 2))]
    path.write_bytes(b"".join(parts))
    with pytest.raises(BadFile, match="several files joined end to end"):
        probe(path)


@pytest.mark.filterwarnings("error")
def test_a_file_that_lacks_its_last_byte_is_read_quietly(tmp_path):
    path = saved(tmp_path / "x.wav", TONE)
    path.write_bytes(path.read_bytes()[:-1])
    assert len(read_audio(path, RATE)) == len(TONE) - 1


@pytest.mark.parametrize(("rate", "message"), [(RATE, "cannot be mapped"), (1, "limit is 60")])
def test_a_file_that_is_too_large_to_map_is_named(tmp_path, monkeypatch, rate, message):
    def refuse(*_, **__):
        raise OSError(12, "Cannot allocate memory")

    path = saved(tmp_path / "x.wav", TONE, rate)
    monkeypatch.setattr("mmap.mmap", refuse)
    with pytest.raises(BadFile, match=message):
        probe(path)
