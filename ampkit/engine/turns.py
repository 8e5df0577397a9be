"""The closures of one turn of a step: a recipe's loss on each micro-batch, seeded."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from ampkit.data.dataset import Batch
from ampkit.data.loader import NamedBatch
from ampkit.data.seeds import derive_seed, seed_everything
from ampkit.engine.recipe import Recipe
from ampkit.errors import UsageError
from ampkit.guard.optimizers import MAIN
from ampkit.guard.runner import Closure, current_pass
from ampkit.guard.shared import SharedPass
from ampkit.loss import Loss


@dataclass(frozen=True)
class MicroBatches:
    """This rank's batches for one turn of one step."""

    recipe: Recipe
    turn: str
    batches: Sequence[NamedBatch]
    seeds: Sequence[int]  # One for each batch.
    # The recipe's `shared_forward` on each batch. The turns of a step have one such dict.
    shared: dict[tuple[int, int], SharedPass[Batch]] = field(default_factory=dict)
    _seeded: list[int] = field(default_factory=list, init=False)  # What `seed_ahead` has set.

    @property
    def ids(self) -> list[str]:
        return [name for batch in self.batches for name in batch.ids]

    @property
    def divisible(self) -> bool:
        return any(len(batch.indices) > 1 for batch in self.batches)

    def closures(self) -> list[Closure]:
        """Return a function for each batch, which gives the same loss however often it is run."""
        return [partial(self._run, *pair) for pair in zip(self.batches, self.seeds, strict=False)]

    def seed_ahead(self) -> None:
        """Seed the first closure now. A pass over one batch then has no seeding inside it."""
        self._seeded[:] = [self._seed_of_turn(self.seeds[0])]
        seed_everything(self._seeded[0])

    @property
    def _shares(self) -> bool:
        return type(self.recipe).shared_forward is not Recipe.shared_forward

    @property
    def _opens(self) -> bool:
        """Whether this turn starts with `shared_forward`, and draws the numbers that follow its."""
        return self._shares and self.turn == next(iter(self.recipe.turns()), MAIN)

    def _seed_of_turn(self, seed: int) -> int:
        if self._opens:
            return derive_seed(seed, "shared")
        return seed if self.turn == MAIN else derive_seed(seed, self.turn)

    def _run(self, named: NamedBatch, seed: int) -> Loss:
        batch, opens, now = named.batch, self._opens, current_pass()
        if self.turn != MAIN and self.turn not in self.recipe.turns():
            return Loss.idle()
        forward = partial(_seeded_forward, self.recipe, batch, seed, self._seeded)
        if opens and now and now.is_rerun:
            batch = forward()
        elif self._shares:
            # Keeping every micro-batch's graph would take the memory that accumulation saves.
            new = SharedPass(forward, keep=len(self.batches) == 1)
            batch = self.shared.setdefault((id(batch), seed), new)()
        if not opens:
            _seed_once(self._seeded, self._seed_of_turn(seed))
        loss = turn_loss(self.recipe, self.turn, batch)
        # Look only now, since a loss function may release its own parameters.
        return Loss.idle() if _is_frozen(self.recipe, self.turn) else loss


def turn_names(recipe: Recipe, last_step: int) -> list[str]:
    """Name a recipe's turns, with any that `turns` gives only later in the run."""
    if type(recipe).turns is Recipe.turns:
        return []
    names: list[str] = []
    for step in (last_step, 0):
        recipe.set_step(step)
        names += recipe.turns()
    if MAIN in names:
        raise UsageError(f'The recipe has a turn "{MAIN}", which is the name of `loss`. Rename it.')
    return list(dict.fromkeys(names))


def with_shared(recipe: Recipe, batch: Batch) -> Batch:
    """Return `batch` with the results of the recipe's `shared_forward`."""
    results = recipe.shared_forward(dict(batch))
    if not isinstance(results, Mapping):
        raise UsageError(
            f"The recipe's shared_forward returns a {type(results).__name__}. Return a dict, as in "
            '{"fake": self.generator(batch["mel"])}.'
        )
    return {**batch, **results}


def turn_loss(recipe: Recipe, turn: str, batch: Batch) -> Loss:
    """Return a turn's loss on a batch from `with_shared`, which is idle if the turn sits out."""
    turns = recipe.turns()
    function: Callable[[Batch], Any] | None = recipe.loss if turn == MAIN else turns.get(turn)
    # Pass a copy of the batch, since the loss function may change it.
    loss = None if function is None else function(dict(batch))
    if loss is None and (turns or turn != MAIN):
        return Loss.idle()
    if not isinstance(loss, Loss):
        whose = "loss" if turn == MAIN else f"turn {turn}"
        other = " To sit a step out, return None." if turns else ""
        raise UsageError(
            f"The recipe's {whose} returns a {type(loss).__name__}. Return ampkit.Loss, as in "
            f'Loss({{"mse": error.mean()}}, frames=lengths.sum()).{other}'
        )
    return Loss.idle() if turn != MAIN and _is_placeholder(loss) else loss


def joined_terms(turns: Mapping[str, Mapping[str, float]]) -> dict[str, float]:
    """Put the loss terms of a step's turns in one dict. All but the main turn's get a prefix."""
    others = ((turn, terms) for turn, terms in turns.items() if turn != MAIN)
    prefixed = {f"{turn}_{name}": x for turn, terms in others for name, x in terms.items()}
    return {**turns.get(MAIN, {}), **prefixed}


def _seed_once(seeded: list[int], seed: int) -> None:
    """Seed the generators, unless that has been done ahead for this call."""
    if not (seeded and seeded.pop() == seed):
        seed_everything(seed)


def _seeded_forward(recipe: Recipe, batch: Batch, seed: int, seeded: list[int]) -> Batch:
    _seed_once(seeded, derive_seed(seed, "shared"))
    return with_shared(recipe, batch)


def _is_frozen(recipe: Recipe, turn: str) -> bool:
    """Tell whether a turn of a recipe that has several has nothing to train at present."""
    if turn != MAIN:
        return not any(x.requires_grad for x in recipe.objectives()[turn].parameters())
    others = {x for name in recipe.turns() for x in recipe.objectives()[name].parameters()}
    return bool(others) and not any(
        x.requires_grad and x not in others for x in recipe.parameters()
    )


def _is_placeholder(loss: Loss) -> bool:
    """Recognise the other usual ways to say that a turn has not started: no frames, or a bare 0."""
    if isinstance(loss.frames, int) and loss.frames == 0:
        return True
    return not any(x.requires_grad for x in loss.terms.values()) and not any(loss.terms.values())
