import dev
import pytest


@pytest.mark.parametrize(
    ("gpus", "platform", "build"),
    [
        ("", "win32", None),
        ("No devices were found", "linux", None),
        ("8.9, 581.15\n", "win32", "cu130"),
        ("8.9, 580.65.06\n", "linux", None),
        ("8.0, 550.54.15\n", "linux", "cu126"),
        ("8.6, 580.65.06\n6.1, 580.65.06\n", "linux", "cu126"),
        ("12.0, 576.02\n", "win32", "cu130"),
    ],
)
def test_a_gpus_owner_gets_a_torch_that_can_use_it(gpus, platform, build):
    options = dev.torch_index(gpus, platform)
    assert (options[-1].rpartition("/")[2] if options else None) == build
