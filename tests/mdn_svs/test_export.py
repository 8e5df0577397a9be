"""What an export does for nnsvs, ENUNU and OpenUtau. nnsvs_check.py runs nnsvs itself."""

import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml

from ampkit.audio.world import spectral_envelope
from ampkit.cli import export
from ampkit.data.stats import Scaler
from ampkit.inference import open_run
from ampkit.recipes.mdn_svs.config import ModelConfig
from ampkit.recipes.mdn_svs.model import Conv1dResnetMDN, TimingModel, nnsvs_keys
from ampkit.recipes.mdn_svs.nnsvs import export_nnsvs
from ampkit.recipes.mdn_svs.nnsvs.dialect import Dialect, increments, length_columns
from ampkit.recipes.mdn_svs.nnsvs.legacy import sptk_alpha
from ampkit.recipes.mdn_svs.nnsvs.network import Columns, longest_sung, widen
from ampkit.recipes.mdn_svs.nnsvs.spectrum import exported_outputs
from ampkit.recipes.mdn_svs.nnsvs.timing import lengthen_vowels, with_clamp
from ampkit.singing.features.outputs import Outputs
from ampkit.singing.features.questions import default_questions, parse_questions
from ampkit.singing.labels.from_score import Repertoire
from ampkit.singing.phonemes import PhonemeClasses

# Four inputs: a rest's flag, the previous and the current pitch in ln(Hz), and a length.
INPUTS = Scaler([0, 5.2, 5.3, 80], [1, 0.3, 0.2, 50], [0, 4.8, 4.8, 1], [1, 6, 6, 400])


@pytest.fixture(scope="module")
def recipe(singer):
    return open_run({"run": str(singer), "device": "cpu"}).eval()


@pytest.fixture(scope="module")
def packed(singer, tmp_path_factory):
    out = tmp_path_factory.mktemp("export") / "voice"
    assert export.main([f"run={singer}", "format=nnsvs", f"out={out}"]) == 0
    return out


def settings(path):
    return yaml.safe_load(path.read_text())


@torch.no_grad()
def heaviest(network, x):
    x = torch.as_tensor(x, dtype=torch.float32)
    return network.head(network(x, torch.tensor([len(x)]), len(x))).heaviest()[0].numpy()


def load(folder):
    """Build a packed voice's acoustic model from its files."""
    net = settings(folder / "acoustic_model.yaml")["netG"]
    sizes = (net["hidden_dim"], net["num_layers"], net["num_gaussians"], net["dim_wise"])
    network = Conv1dResnetMDN(net["in_dim"], net["out_dim"], ModelConfig(*sizes, False, -7.0))
    state = torch.load(folder / "acoustic_model.pth")["state_dict"]
    keys = nnsvs_keys(net["num_layers"], relu=True)
    network.load_state_dict({ours: state[theirs] for ours, theirs in keys.items()})
    return network


def widened(layout, *, relu=True, dim_wise=True):
    """Return functions from raw inputs to raw outputs, for a random model and for its export."""
    torch.manual_seed(0)
    size, config = sum(layout.sizes), ModelConfig(8, 3, 2, dim_wise, False, -7.0, relu)
    outputs = Scaler(np.linspace(-1, 1, size), np.linspace(2, 0.1, size))
    trained = Conv1dResnetMDN(4, size, config)
    with torch.no_grad():
        for weight in trained.parameters():
            weight += 0.1 * torch.randn_like(weight)
    columns = Columns(range(4), lengths=[3], pitch=2, other_pitches=[1], rest=0, increments={})
    state, shape = widen(trained.state_dict(), config, columns, INPUTS, outputs, layout)
    wide = Conv1dResnetMDN(4, size, shape)
    wide.load_state_dict(state)
    return [
        lambda x, n=n: outputs.restore(heaviest(n, INPUTS.normalise(x))) for n in (trained, wide)
    ]


def song(length, rest=0):
    """Three phonemes of 60 frames, of which the second claims to be `length` long."""
    return np.array([[0, 5, 5, 60], [rest, 5, 5.5, length], [0, 5.5, 5.2, 230]]).repeat(60, 0)


@pytest.mark.parametrize(
    ("layout", "options"),
    [
        (Outputs(1), {}),
        (Outputs(2, windows=3), {"relu": False}),
        (Outputs(1, relative_f0=False), {"dim_wise": False}),
    ],
)
def test_the_wider_model_is_the_trained_one_with_an_absolute_pitch(layout, options):
    trained, wide = widened(layout, **options)
    x = song(400, rest=1)
    expected = trained(x)
    if layout.relative_f0:
        steps = np.diff(np.pad(x[:, 2], 1, "edge"))
        written = np.column_stack([x[:, 2], (steps[1:] + steps[:-1]) / 2, np.diff(steps)])
        expected[:, layout.lf0 : layout.vuv] += written[:, : layout.windows]
    np.testing.assert_allclose(wide(x), expected, atol=1e-4)


def test_a_length_beyond_training_is_sung_like_any_other_long_one():
    trained, wide = widened(Outputs(1, relative_f0=False))
    fixed = song(60)
    fixed[:, 1], fixed[:, 3] = fixed[:, 2], INPUTS.mean[3] + INPUTS.std[3]
    assert np.abs(trained(song(20_000))).max() > 10 * np.abs(trained(fixed)).max()
    for length in (231, 20_000):
        sung = wide(song(length))
        np.testing.assert_allclose(sung[51:129], trained(fixed)[51:129], atol=1e-3)
        np.testing.assert_allclose(sung[:45], trained(song(60))[:45], atol=1e-4)
        assert np.abs(sung).max() < 2 * np.abs(trained(song(400))).max()
    alone = song(60) * [1, 0, 1, 1]
    np.testing.assert_allclose(wide(alone), trained(fixed), atol=1e-3)


def test_a_long_rest_is_silent_and_so_is_a_segment_with_no_note():
    layout = Outputs(1)
    _, wide = widened(layout)
    for sung in (wide(song(5000, rest=1))[75:105], wide(np.array([[1, 0, 0.0, 50]] * 50))):
        np.testing.assert_allclose(sung[:, [0, layout.vuv]], [[-26, 0]] * len(sung), atol=1e-4)
    assert wide(song(5000, rest=1))[:65, 0].min() > -20


@torch.no_grad()
def test_a_timing_model_clamps_its_lengths_and_gives_the_rest_to_the_vowel():
    model = TimingModel(4).eval()
    state, raw = with_clamp(model.state_dict(), INPUTS, [3]), song(5000)[[0, 60, 60]]
    raw[:, 0] = 1, 1, 0
    lengthen_vowels(state, INPUTS, length=3, vowel=0, unit=50)
    x = torch.from_numpy(INPUTS.normalise(raw))
    for layer in ("model.0", "model.3", "model.6"):
        x = (x @ state[f"{layer}.weight"].T + state[f"{layer}.bias"]).relu()
    expected = model(torch.from_numpy(INPUTS.normalise(raw.clip(max=400)))).mu.flatten(1)
    expected[1] += 2 * (5000 - 400) / 50
    found = x @ state["model.9.mu.weight"].T + state["model.9.mu.bias"]
    np.testing.assert_allclose(found, expected, atol=1e-4)


def test_nnsvs_finds_no_frame_to_filter_and_the_files_hold_the_fixed_gains(packed, recipe):
    spec, phrase = recipe.voice.spec, recipe.dataset("train").items.phrases[0]
    questions = parse_questions((packed / "qst.hed").read_text(), packed)
    first = next(x for x in questions if x.numeric and x.patterns[0].startswith("/E"))
    assert first.answer("x@x^x-a+x=x/D:C4!/E:C4]/F:C4#") == -1
    assert settings(packed / "config.yaml")["acoustic"]["relative_f0"] is False

    own, phonemes = phrase.labels.inputs(phrase.frames), phrase.labels.phonemes(phrase.frames)
    place = sum(not x.numeric for x in spec.questions)
    added = questions[place:][: len(questions) - len(spec.questions)]
    added = [[max(x.answer(f"^x-{name}+x"), 0) for x in added] for name in phonemes]
    lengths = length_columns(spec.questions)
    own[:, lengths] = own[:, lengths].clip(max=longest_sung(spec.inputs["acoustic"])[lengths])
    x = np.hstack([own[:, :place], added, own[:, place:]])
    # Imitate OpenUtau, in whose labels every phoneme is alone in its syllable.
    for flag, column in increments(questions).items():
        x[:, flag], x[:, column] = x[:, column] - 1, 1
    assert x[:, list(increments(questions))].any(0).tolist() == [True, True]
    scaler = {path.stem: np.load(path) for path in packed.glob("*_acoustic_scaler_*.npy")}
    x = x * scaler["in_acoustic_scaler_scale"] + scaler["in_acoustic_scaler_min"]
    sung = heaviest(load(packed), x) * scaler["out_acoustic_scaler_scale"]
    sung += scaler["out_acoustic_scaler_mean"]

    expected = heaviest(recipe.acoustic, spec.inputs["acoustic"].normalise(own))
    expected = spec.outputs["acoustic"].restore(expected)
    centre, (_, gain, attenuation) = (
        spec.outputs["acoustic"].mean[:60],
        exported_outputs(recipe.voice),
    )
    assert gain[0] == gain[1] == 1 < gain.max() <= 2
    expected[:, :60] = centre + gain * (expected[:, :60] - centre)
    expected[:, 0] -= attenuation * np.log(10) / 10
    expected[:, 60] += phrase.labels.written_log_f0(phrase.frames)
    np.testing.assert_allclose(sung, expected, atol=1e-4)


def test_a_loud_voice_is_turned_down_to_one_level_and_a_quiet_one_is_not(recipe, monkeypatch):
    scaler, found = recipe.voice.spec.outputs["acoustic"], {}
    mean = scaler.mean
    for decibels in (-60, 30, 50):
        monkeypatch.setattr(
            scaler, "mean", mean + np.eye(len(mean))[0] * decibels * np.log(10) / 10
        )
        found[decibels] = exported_outputs(recipe.voice)
    assert found[-60].attenuation == 0
    assert found[50].attenuation - found[30].attenuation == pytest.approx(20, abs=0.01)
    assert found[50].scaler.mean[0] == pytest.approx(found[30].scaler.mean[0], abs=0.01)


def test_the_older_enunu_gets_its_layout_and_the_same_spectrum_in_sptks_coding(packed, recipe):
    config, spec = settings(packed / "enuconfig.yaml"), recipe.voice.spec
    for model in ("timelag", "duration", "acoustic"):
        folder = packed / config["model_dir"] / model
        inputs = settings(folder / "model.yaml")["netG"]["in_dim"]
        state = torch.load(folder / config[model]["checkpoint"])["state_dict"]
        assert next(x for x in state.values() if x.ndim > 1 and x.shape[1] > 1).shape[1] == inputs
    assert "model.4.mu.bias" in torch.load(packed / "legacy/duration/model.pth")["state_dict"]
    assert (config["acoustic"]["post_filter"], config["acoustic"]["relative_f0"]) == (False, True)
    questions = parse_questions((packed / config["question_path"]).read_text(), packed)
    assert [x.name for x in questions if x.numeric][:3] == ["d1", "e1", "f1"]

    stats = packed / config["stats_dir"]
    inputs, outputs = (
        pickle.loads((stats / f"{side}_acoustic_scaler.joblib").read_bytes())
        for side in ("in", "out")
    )
    x = spec.inputs["acoustic"].low[None].copy()
    x[0, -1] = longest_sung(spec.inputs["acoustic"])[-1]
    expected = spec.inputs["acoustic"].normalise(x)
    x[0, -1] = 1e5
    np.testing.assert_allclose(inputs.transform(x), expected, atol=1e-6)
    normalised = np.zeros((2, len(outputs.var_)))
    normalised[:, spec.layout.vuv] = -0.01, 0.01
    restored, rate = outputs.inverse_transform(normalised), spec.prepared["sample_rate"]
    assert restored[0, spec.layout.vuv] < 0.1 < 0.3 < restored[1, spec.layout.vuv]
    world = np.log(spectral_envelope(exported_outputs(recipe.voice).scaler.mean[None, :60], rate))[
        0
    ]
    delay, alpha = np.exp(-1j * np.linspace(0, np.pi, len(world))), sptk_alpha(rate)
    sptk = 2 * np.polyval(restored[0, 59::-1], (delay - alpha) / (1 - alpha * delay)).real
    assert 10 / np.log(10) * np.abs(sptk - world).mean() < 0.5  # In decibels.


def test_the_all_pass_constants_are_pysptks():
    rates = (16_000, 22_050, 24_000, 32_000, 44_100, 48_000)
    assert [sptk_alpha(rate) for rate in rates] == [0.41, 0.455, 0.466, 0.504, 0.544, 0.554]


def voice_of(phonemes, vowels="a", **classes):
    return Repertoire(phonemes.split(), PhonemeClasses(frozenset(vowels.split()), **classes), 0, 0)


def answers(questions, letter, *phonemes):
    return [x.answer("{}@{}^{}-{}+{}={}_".format(letter, *phonemes)) for x in questions]


@pytest.mark.parametrize(("rest", "letter"), [("SP", "p"), ("sil", "s"), ("pau", "p")])
def test_enunus_rests_and_breaths_get_the_answers_of_the_voices_own(rest, letter):
    voice = voice_of(f"a k AP q {rest}", noises=frozenset({"q"}))
    more = f'QS "p" {{p@*}}\nQS "s" {{s@*}}\nQS "far" {{*@{rest}^*}}\nQS "two" {{*^{rest}-AP+*}}'
    own = parse_questions(default_questions(voice.phonemes, "a") + more, Path("q"))
    dialect = Dialect(voice)
    exported = dialect.questions(own)
    pairs = {
        "p pau": f"{letter} {rest}",
        "s sil": f"{letter} {rest}",
        "b br": "b AP",
        "b cl": "b q",
    }
    for theirs, ours in pairs.items():
        expected = answers(own, ours[0], rest, rest, ours[2:], rest, rest)
        assert answers(exported, theirs[0], "pau", "pau", theirs[2:], "pau", "pau") == expected
    table, _ = dialect.table({"hush": [rest], "gasp": ["AP"]})
    assert table["R"] == table["hush"] == table["SP"] == ["pau"]
    assert table["息"] == table["AP"] == table["gasp"] == ["br"]
    assert (table["っ"], table["か"]) == (["cl"], ["k", "a"])
    flags = {x.name: x.phonemes for x in dialect.added_questions()}
    assert set(flags["C-VUV_Unvoiced"]) == {"pau", "sil", rest, "br", "AP", "k", "cl", "q"}
    assert flags["C-VUV_Voiced"] == ["a"]


@pytest.mark.parametrize("phonemes", ["a SP", "a SP EP"])
def test_a_voice_with_no_inhalation_rests_for_a_breath(phonemes):
    table, _ = Dialect(voice_of(phonemes)).table({})
    assert table["息"] == table["br"] == table["AP"] == ["pau"]


def test_vowels_that_utaupy_takes_for_consonants_are_asked_for_by_name():
    text = 'QS "v" {v@*}\nQS "c" {c@*}\nCQS "p15" {$(\\d+)]}\nCQS "e7" {@(\\d+)#}'
    own, dialect = parse_questions(text, Path("q")), Dialect(voice_of("aa ow N b pau", "aa ow"))
    exported = dialect.questions(own)
    assert answers(exported, "c", "x", "x", "aa", "x", "x")[:2] == [1, 0]
    assert answers(exported, "v", "x", "x", "N", "x", "x")[:2] == [0, 1]
    assert dialect.misread(own) == ["p15"]
    assert Dialect(voice_of("a N b pau", "a N")).misread(own) == []
    assert length_columns(own) == [3, 7]


def test_the_flags_for_openutau_find_a_lone_consonant_and_what_follows_it():
    flags = [x for x in Dialect(voice_of("a k pau")).added_questions() if "Lone" in x.name]
    expected = {
        "^a-k+a=/A:1-1/B:1_1": [0, 1],
        "^k-a+a=/A:1-1/B:1_1": [1, 0],
        "^k-pau+a=/A:1-1/B:xx_xx": [0, 0],
        "^a-k+a=/A:1-1/B:2_1": [0, 0],  # An ordinary syllable.
        "^k-a+a=/A:1-1/B:2_1": [0, 0],
        "^k-a+a=/A:2-1/B:1_1": [0, 0],  # A vowel after a syllable that ends in a consonant.
    }
    assert {text: [x.answer(text) for x in flags] for text in expected} == expected


def test_a_phoneme_that_openutau_sends_as_a_lyric_stays_itself():
    own = {"n": ["e", "n"], "ne": ["n", "e"], "e": ["e"]}
    table, clashes = Dialect(voice_of("e n pau", "e")).table(own)
    assert (table["n"], table["ne"], clashes) == (["n"], ["n", "e"], ["n"])


def test_the_export_says_what_it_leaves_behind(recipe, tmp_path, caplog, monkeypatch):
    caplog.set_level("INFO", "ampkit")
    for name, pitch in (("plain", None), ("lively", object())):
        monkeypatch.setattr(recipe.voice, "pitch", pitch, raising=False)
        caplog.clear()
        export_nnsvs(recipe.voice, recipe.config.model, tmp_path / name)
        for text in (caplog.text, " ".join((tmp_path / name / "readme.txt").read_text().split())):
            assert ("pitch model is not exported" in text) == (pitch is not None)
            assert all(x in text for x in ("neural vocoder", "variance filter", "force_fix_vuv"))
