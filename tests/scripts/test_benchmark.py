import pytest
import torch
from benchmark import compare
from contenders import Entry
from workloads import WORKLOADS, our_step


@pytest.mark.parametrize(
    ("name", "parameters"),
    [("mdn_svs", 996_436), ("tacotron2", 28.3e6), ("tacotron2_ddc", 47.1e6)],  # The peers' counts.
)
def test_our_side_has_the_peers_size(name, parameters):
    with torch.device("meta"):
        recipe = WORKLOADS[name].recipe()
    assert sum(x.numel() for x in recipe.parameters()) == pytest.approx(parameters, rel=0.02)


def test_a_timed_step_trains_and_a_skipped_one_is_void():
    workload = WORKLOADS["mdn_svs"]
    recipe, batch = workload.recipe(), workload.batch((2, 20), torch.device("cpu"))
    before = [x.clone() for x in recipe.parameters()]
    step = our_step(recipe, batch, "fp32")
    step()
    assert not any(map(torch.equal, before, recipe.parameters()))
    batch["targets"][0, 0] = torch.nan
    with pytest.raises(RuntimeError, match="void"):
        step()


def test_the_operation_count_is_three_products_for_each_weight():
    workload = WORKLOADS["mdn_svs"]
    weights = sum(x.numel() for x in workload.recipe().parameters() if x.dim() > 1)
    first_layer = 86 * 128 * 7  # Its input needs no gradient.
    assert workload.flops((2, 50)) == pytest.approx(200 * (3 * weights - first_layer), rel=0.01)


def test_each_ratio_is_against_the_peers_best_entry_for_it():
    ours = Entry("mdn_svs", "cpu", "bf16")
    fp32 = ours._replace(peer=True, precision="fp32")
    entries = {"ampkit": ours, "tuned": fp32._replace(tuned=True), "default": fp32}
    entries["half"] = ours._replace(peer=True, tuned=True)
    times = {name: [x, x] for name, x in zip(entries, (1, 3, 5, 2), strict=True)}
    result = compare(entries, times, dict(zip(entries, (100, 800, 400, 200), strict=True)))
    assert (result["vs_fp32"], result["vs_best"], result["memory_ratio"]) == (3, 2, 0.25)


def test_malloc_is_tuned_for_an_entry_whatever_the_shell_has_set(monkeypatch):
    monkeypatch.setenv("MALLOC_TRIM_THRESHOLD_", "1")
    entry = Entry("mdn_svs", "cpu", "fp32", peer=True)
    assert "MALLOC_TRIM_THRESHOLD_" not in entry.environment()
    tuned = entry._replace(tuned=True).environment()
    assert tuned["MALLOC_MMAP_MAX_"] == "0"
    assert int(tuned["MALLOC_TRIM_THRESHOLD_"]) > 2**32


def test_the_vocoders_generator_has_the_size_of_hifigans():
    generator = WORKLOADS["vocoder"].recipe().generator
    assert sum(x.numel() for x in generator.parameters()) == pytest.approx(13.94e6, rel=0.02)
