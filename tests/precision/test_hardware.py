import pytest
import torch

from ampkit.errors import UsageError
from ampkit.precision.hardware import choose_device, choose_precision

CPU = torch.device("cpu")


@pytest.mark.parametrize(
    ("name", "capability", "expected"),
    [
        ("H100", (9, 0), "bf16"),
        ("RTX 3060", (8, 6), "bf16"),
        ("Tesla T4", (7, 5), "fp16"),
        ("GeForce GTX 1660", (7, 5), "fp32"),
        ("GeForce GTX 1080", (6, 1), "fp32"),
        ("NVIDIA T1000 8GB", (7, 5), "fp32"),
        ("NVIDIA GeForce MX450", (7, 5), "fp32"),
        ("Quadro RTX 4000", (7, 5), "fp16"),
        ("AMD Radeon RX 6800", (10, 3), "fp32"),
        ("AMD Radeon RX 7900 XTX", (11, 0), "bf16"),
        ("AMD Instinct MI50", (9, 0), "fp32"),
        ("AMD Instinct MI250X", (9, 0), "bf16"),
    ],
)
def test_auto_on_a_gpu(monkeypatch, name, capability, expected):
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: name)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    choice = choose_precision("auto", torch.device("cuda"))
    assert choice.name == expected
    assert name in choice.reason


@pytest.mark.parametrize(
    ("flags", "onednn", "expected"),
    [
        ({"avx512_bf16": True}, True, "bf16"),
        ({"amx_bf16": True}, True, "bf16"),
        ({"avx512_bf16": True}, False, "fp32"),
        ({"avx512_f": True}, True, "fp32"),
    ],
)
def test_auto_on_a_cpu(monkeypatch, flags, onednn, expected):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: flags)
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: True)
    monkeypatch.setattr(torch.ops.mkldnn, "_is_mkldnn_bf16_supported", lambda: onednn, False)
    assert choose_precision("auto", CPU).name == expected
    assert choose_precision("bf16", CPU).emulated == (expected != "bf16")
    assert "emulated" in choose_precision("fp16", CPU).reason
    assert not choose_precision("fp32", CPU).emulated


def test_a_gpu_that_torch_cannot_use_is_pointed_out(monkeypatch, caplog):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr("shutil.which", lambda name: name)
    assert choose_device("auto") == CPU
    assert "Install a CUDA build" in caplog.text


def test_a_missing_device_is_refused():
    with pytest.raises(UsageError, match="Choose from auto, cpu"):
        choose_device("cuda:99")
