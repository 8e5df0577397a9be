"""Tacotron 2's own settings. Their defaults are in conf/recipe/ and conf/recipe_size/."""

from dataclasses import dataclass
from typing import Annotated

from ampkit.config.schema import Count, Fraction, NotNegative, Positive, Rule, Whole
from ampkit.errors import UsageError
from ampkit.speech.config import SpeechConfig

_ODD = Rule(lambda n: n > 0 and n % 2 == 1, "an odd number")
_EVEN = Rule(lambda n: n > 0 and n % 2 == 0, "an even number")
_FALLING = Rule(
    lambda rs: bool(rs) and rs == sorted(rs, reverse=True), "a number, or a falling list of them"
)


@dataclass(frozen=True)
class ModelConfig:
    """The `model` section. `r` is the reduction factor: the frames that a decoder step emits."""

    encoder_width: Annotated[int, _EVEN]
    prenet_width: Count
    decoder_width: Count
    attention_width: Count
    attention_kernel: Annotated[int, _ODD]
    postnet_width: Count
    postnet_layers: Count
    encoder_dropout: Fraction
    prenet_dropout: Fraction
    synthesis_dropout: Fraction
    decoder_dropout: Fraction
    postnet_dropout: Fraction
    r: Annotated[list[Count], _FALLING]
    r_every: Count
    ddc: bool
    coarse_r: Count
    coarse_width: Count
    prosody_size: Whole

    def r_at(self, applied: int) -> int:
        """Return the reduction factor after `applied` optimizer steps."""
        return self.r[min(applied // self.r_every, len(self.r) - 1)]


@dataclass(frozen=True)
class LossConfig:
    """The `loss` section: each term's weight, under the term's name, and the terms' settings."""

    decoder_mel: NotNegative
    postnet_mel: NotNegative
    decoder_diff: NotNegative
    postnet_diff: NotNegative
    decoder_ssim: NotNegative
    postnet_ssim: NotNegative
    stop: NotNegative
    coarse_mel: NotNegative
    ddc_attention: NotNegative
    guided_attention: NotNegative
    prosody_kl: NotNegative
    stop_emphasis: Positive
    guide_sigma: Positive
    kl_warmup: Count
    ddc_steps: Count


@dataclass(frozen=True)
class Tacotron2Config(SpeechConfig):
    """All the settings of a `tacotron2` run."""

    model: ModelConfig
    loss: LossConfig

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (self.loss.decoder_mel or self.loss.postnet_mel):
            raise UsageError("loss.decoder_mel and loss.postnet_mel are both 0. Raise one.")
