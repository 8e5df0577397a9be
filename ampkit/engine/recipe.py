"""`Recipe`: a model, its data and its loss. The harness does the rest."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Protocol, Self

from torch import Tensor, nn

from ampkit.config.sections import Synthesis
from ampkit.data.dataset import Batch, Item, Items, pad_collate
from ampkit.errors import UsageError
from ampkit.loss import Loss

if TYPE_CHECKING:
    from ampkit.report.tensorboard import TensorBoardLogger


class Recipe(nn.Module, ABC):
    """Subclass this with `dataset` and `loss`; every other method is optional.

    The constructor builds the model from `config` and `prepared`, and reads no corpus, so that
    a checkpoint alone is enough to rebuild it.
    """

    defaults: ClassVar[Mapping[str, Any]] = {}
    """Defaults by dotted key. Those under `model` and `loss` are new settings, of its own."""

    metric_names: ClassVar[tuple[str, ...]] = ()
    """The keys of `metrics`, which `train.monitor` may name besides `loss`. Lower is better."""

    export_formats: ClassVar[tuple[str, ...]] = ()
    """The formats that `export` writes."""

    sample_files: ClassVar[tuple[str, ...]] = ()
    """Glob patterns for the files that `preview` writes, so that a clash is found at the start."""

    synthesis_options: ClassVar[type[Any]] = Synthesis
    """A dataclass whose fields are the keys of `ampkit-synth`. `synthesise` is given one."""

    _origin: ClassVar[tuple[Path, str] | None] = None  # The file and the name of a user's class.

    def __init__(self, config: Any = None, prepared: Mapping[str, Any] | None = None) -> None:
        super().__init__()
        self.config, self.prepared = config, prepared or {}

    @classmethod
    def _build(cls, config: Any, prepared: Mapping[str, Any]) -> Self:
        recipe = cls(config, prepared)
        recipe.config, recipe.prepared = config, prepared  # Its constructor may not pass them on.
        if not any(True for _ in recipe.parameters()):
            raise UsageError(f"{cls.__name__} has no parameters. Make its layers in __init__.")
        if any(map(nn.parameter.is_lazy, recipe.parameters())):
            raise UsageError(f"{cls.__name__} has lazy layers. Give them their sizes.")
        return recipe

    def _load(self, weights: Mapping[str, Tensor]) -> None:
        try:
            self.load_state_dict(weights)
        except RuntimeError as error:
            first = str(error).partition("\n")[2].strip().partition("\n")[0][:300].rstrip(". ")
            raise UsageError(
                f"The stored weights do not fit {type(self).__name__}: {first}. Use the code that "
                "they were trained with, or start a new run."
            ) from error

    @classmethod
    def prepare(cls, config: Any) -> dict[str, Any]:
        """Compute plain data from the corpus, once for a run. The checkpoint stores it."""
        return {}

    @classmethod
    def from_corpus(cls, config: Any) -> Self:
        """Build the model of a new run. Override this to keep a corpus that `prepare` has read."""
        return cls._build(config, cls.prepare(config))

    @abstractmethod
    def dataset(self, split: str) -> Items:
        """Return the items of "train", "valid" or "all": dicts of tensors, each with an `id`."""

    @abstractmethod
    def loss(self, batch: Batch) -> Loss:
        """Return a batch's loss terms.

        The harness may call this again for the same step, so it must change nothing but
        registered buffers, and draw random numbers only from torch. Any scalars in a dict at
        `Loss.outputs["curves"]` are logged beside the terms.
        """

    @staticmethod
    def collate(items: Sequence[Item]) -> Batch:
        """Pad tensors along their first dimension, and add their lengths as `<key>_lengths`."""
        return pad_collate(items)

    def objectives(self) -> dict[str, nn.Module]:
        """Name the parts that have an optimizer of their own. All the rest is objective "main".

        Unless it has a turn, a part shares `loss` and its backward pass, and detaches its input.
        """
        return {}

    def turns(self) -> dict[str, Callable[[Batch], Loss]]:
        """Give the objectives that have a loss of their own, as a GAN's discriminator has.

        In each step they are updated in this order, and then those of `loss`. Each has its own
        loss scale. A turn that is skipped ends the step.
        """
        return {}

    @staticmethod
    def recording_of(item: str) -> str:
        """Return the name in `data.exclude` that leaves out the item with this id."""
        return item

    def metrics(self, batches: Iterable[Batch]) -> dict[str, float]:
        """Score the model. This runs in fp32, in eval mode and without gradients."""
        return {}

    def preview(self, batch: Batch, log: "TensorBoardLogger", step: int, samples: Path) -> None:
        """Log pictures and sound for a batch of one validation item; files go in `samples`."""

    def set_step(self, applied: int) -> None:
        """Move any schedule of the recipe's own to `applied` steps."""

    def synthesise(self, request: Any) -> None:
        """Write what `ampkit-synth` is asked for. This runs as `metrics` does."""
        raise UsageError(f"{type(self).__name__} has no synthesise method. Add one to its class.")

    def synthesis_example(self, samples: Path) -> dict[str, Path]:
        """Write something to try into `samples`, and return its keys for `ampkit-synth`."""
        return {}

    def export(self, format: str, out: Path) -> None:
        """Write one of `export_formats` into the folder `out`. This runs as `metrics` does."""

    def inherited_config(self) -> dict[str, Any]:
        """Return the sections of settings that a run inherits if this is its `init_from`."""
        return {"model": self.config.model}

    def init_from(self, config: Any) -> Self:
        """Return a model for `config` and its corpus, which starts from this one's weights."""
        child = self._build(config, self.prepared)
        child._load(self.state_dict())
        return child


def checked(loss: Loss) -> Loss:
    if not isinstance(loss, Loss):
        raise UsageError(
            f"The recipe's loss returns a {type(loss).__name__}. Return ampkit.Loss, as in "
            'Loss({"mse": error.mean()}, frames=lengths.sum()).'
        )
    return loss


class PretrainedSource(Protocol):
    """What `init_from` names: a run's recipe, or another program's model."""

    def inherited_config(self) -> dict[str, Any]: ...

    def init_from(self, config: Any) -> Recipe: ...
