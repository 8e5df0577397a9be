"""The mel settings that neural vocoders were trained on."""

from dataclasses import dataclass, replace
from typing import Literal

PresetName = Literal[
    "hifigan",
    "waveglow",
    "vocos",
    "bigvgan_22k",
    "bigvgan_v2_22k",
    "bigvgan_24k",
    "bigvgan_v2_44k",
    "bigvgan_v2_44k_512",
]


@dataclass(frozen=True)
class MelPreset:
    """Natural-log magnitudes through a Hann window as long as the FFT."""

    sample_rate: int
    mels: int
    top_hz: float
    fft: int = 1024
    hop: int = 256
    htk: bool = False  # HTK's scale with unnormalised filters, instead of Slaney's.
    centred: bool = False  # N samples give N // hop + 1 frames if so, and otherwise N // hop.
    epsilon: float = 1e-9  # Inside the magnitude's square root.
    floor: float = 1e-5
    peak: float | None = 0.95  # What the vocoder's training audio was normalised to.

    @property
    def padding(self) -> int:
        """The samples that are reflected at each end."""
        return self.fft // 2 if self.centred else (self.fft - self.hop) // 2

    @property
    def frames_per_second(self) -> float:
        return self.sample_rate / self.hop


_HIFIGAN = MelPreset(22_050, 80, 8000)
_WAVEGLOW = replace(_HIFIGAN, centred=True, epsilon=0.0, peak=None)

PRESETS: dict[PresetName, MelPreset] = {
    "hifigan": _HIFIGAN,
    "waveglow": _WAVEGLOW,
    "vocos": replace(_WAVEGLOW, sample_rate=24_000, mels=100, top_hz=12_000, htk=True, floor=1e-7),
    "bigvgan_22k": _HIFIGAN,
    "bigvgan_v2_22k": MelPreset(22_050, 80, 11_025),
    "bigvgan_24k": MelPreset(24_000, 100, 12_000),
    "bigvgan_v2_44k": MelPreset(44_100, 128, 22_050),
    "bigvgan_v2_44k_512": MelPreset(44_100, 128, 22_050, fft=2048, hop=512),
}
