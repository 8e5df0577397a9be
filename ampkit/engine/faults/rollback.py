"""Keeping a known-good state in memory, and going back to it when a run blows up.

A high loss may come from the weights, or from a change in the objective or the data, such as a new
reduction factor. The two are told apart by running the present weights and the known-good ones on
the same batches.
"""

import math
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor, nn

from ampkit.data.loader import NamedBatch
from ampkit.data.seeds import derive_seed
from ampkit.engine.distributed import Ranks
from ampkit.engine.faults.divergence import WINDOW, LossHistory
from ampkit.engine.loader import TrainLoader
from ampkit.engine.state import TrainingState
from ampkit.engine.turns import MicroBatches, joined_terms
from ampkit.errors import TrainingDiverged
from ampkit.guard.exceptions import is_out_of_memory
from ampkit.guard.results import PassResult
from ampkit.guard.verdict import StepResult
from ampkit.precision.execution import plain_path
from ampkit.tensors import map_tensors

Step = Sequence[NamedBatch]  # The micro-batches of one step.

# Learning-rate factors for the first rollback, the second, and each one after.
_RATE_CUTS = (0.5, 0.2, 0.1)
_RECOVERED_STEPS = 500  # This many applied steps after a rollback, the count of tries is reset.
# Copy the state at an interval of a twentieth of the steps so far, but of 10 to 500 steps.
_FEWEST_STEPS, _MOST_STEPS, _SHARE_OF_RUN = 10, 500, 20
_CONFIRMING_STEPS = 10
# This many high losses put the weights in doubt. A single one is just a hard batch.
_DOUBTFUL_STEPS = 2
# When to test whether the present weights give a worse loss than the known-good ones. Waiting
# longer is no use: the loss may come down by itself although the model is ruined.
_HIGH_STEPS = 10  # Test once `LossHistory.high` holds this many losses.
_GROSS_STEPS = 3  # Test once `LossHistory.is_gross` is true for this many steps in a row.
_PLATEAU_STEPS = 200  # A slow rise has ended once this many steps bring no new high.
_GROWTH = 1.5  # A weight matrix whose norm grows by this factor may have just blown up.


class BlewUp(TrainingDiverged):
    """The run has blown up and no try is left. The state has gone back to the good copy."""


@dataclass(frozen=True)
class SavedState:
    """A copy, on the CPU, of a state that a rollback can go back to."""

    parts: dict[str, Any]  # The result of `TrainingState.state_dict`.
    peak_rate: float  # The learning rate that these weights were trained with.
    losses: LossHistory
    matrix_norms: list[float]

    @classmethod
    def of(cls, state: TrainingState, peak_rate: float) -> "SavedState":
        norms = _matrix_norms(state.recipe)
        return cls(_copied(state.state_dict()), peak_rate, state.counters.losses, norms)

    @property
    def attempted(self) -> int:
        return self.parts["progress"]["attempted"]

    @property
    def applied(self) -> int:
        return self.parts["progress"]["applied"]


class Rollback:
    """Follows the training loss, says whether the weights may be saved, and rolls them back.

    Every rank has one, and all must call its methods at the same steps, except `after_error`.
    """

    def __init__(self, state: TrainingState, loader: TrainLoader, ranks: Ranks) -> None:
        self._state = state
        self._counters = state.counters
        self._loader = loader
        self._ranks = ranks
        self._most_tries = state.config.guard.max_rollbacks
        # The last state known to be good, or None if rollbacks are turned off.
        self._good = None if self._most_tries is None else self._copy_known_state()
        # A newer copy, which replaces the good state once later steps confirm it.
        self._candidate: SavedState | None = None
        # No candidate is copied before this applied step.
        self._next_copy = self._counters.applied + _FEWEST_STEPS
        self._disturbed = False  # Whether the loss has been high since the candidate was taken.
        self._latest: deque[Step] = deque(maxlen=2)  # The batches of the last applied steps.
        self._skipping = False
        self._gross_steps = 0  # Consecutive steps with a grossly high loss.
        # To track a slow rise of the loss: the level where it began, its peak, and the peak's step.
        self._lowest, self._top, self._top_at = math.inf, -math.inf, 0

    def after_step(self, batches: Step, result: StepResult) -> bool:
        """Follow the loss, and roll back if it has stayed high. Return whether it did."""
        self._skipping = not result.applied
        # A step that the last turn sat out has a loss that is not comparable with the others'.
        if self._good is None or not result.applied or result.idle:
            return False
        counters = self._counters
        self._latest.append(batches)
        loss = counters.losses.total(result.terms)
        counters.losses = counters.losses.add(loss)
        if not self._good.losses.recent:
            # Use the first loss as the good state's level, since it was measured on those weights.
            self._good = replace(self._good, losses=counters.losses)
        if counters.applied - counters.rolled_back_at > _RECOVERED_STEPS:
            counters.tries = 0
        # Compare with the good state's loss level, since the current level follows a slow rise.
        self._gross_steps = self._gross_steps + 1 if self._good.losses.is_gross(loss) else 0
        high_steps = len(counters.losses.high)
        lasting = high_steps >= WINDOW
        if not (lasting or high_steps == _HIGH_STEPS or self._gross_steps == _GROSS_STEPS):
            self._renew_good_state(self._good)
        elif self._are_weights_worse(self._latest, share=0.25):
            self._roll_back(f"the loss has blown up, to {loss:.3g}")
            return True
        elif lasting:
            counters.losses = counters.losses.at_new_level()
            self._good, self._candidate = self._copy_known_state(), None
            self._lowest = math.inf
        return False

    def after_too_many_skips(self, batches: Step, error: TrainingDiverged) -> None:
        """Roll back if the weights are the cause of the skips, and otherwise raise `error`."""
        # If no step has been applied, the current weights are the good ones, and cannot be worse.
        if not (self._latest and self._are_weights_worse([batches], share=1.0)):
            raise error
        self._roll_back("the weights have blown up, so that step after step fails")

    def is_good(self) -> bool:
        """Tell whether the present weights may be saved. No pass is run unless in doubt."""
        if self._is_in_doubt() and self._are_weights_worse(self._latest, share=1.0):
            return False
        # Take a new copy soon, so that no rollback goes far behind this checkpoint.
        self._next_copy = 0
        return True

    def at_end(self) -> bool:
        """Roll back if the run is ending amid a blow-up. Return whether it did."""
        if self._good is None or self.is_good():
            return False
        self._prefer_candidate()
        failing = any(self._ranks.gather(self._probe(self._latest[-1]) is None))
        cause = "the run has ended amid a blow-up"
        if failing or not self._good.applied:
            raise self._give_up(f"{cause}, so these weights are not saved")
        self._roll_back(cause)
        return True

    def after_error(self) -> None:
        """After an error, restore the good state if the weights are bad. Needs no other rank."""
        if not (self._good and self._is_in_doubt()):
            return
        try:
            worse = self._compare(self._latest[-1], share=1.0)
        except BaseException:  # The error that ended the run may recur during the comparison.
            worse = None
        if worse or (worse is None and self._gross_steps):
            step = self._restore(going_on=False).attempted
            self._state.notify(
                [f"The loss was blowing up, so the weights of step {step} are kept."]
            )

    def _copy_known_state(self) -> SavedState:
        return SavedState.of(self._state, self._counters.good_rate or self._state.peak_rate)

    def _renew_good_state(self, good: SavedState) -> None:
        counters = self._counters
        self._disturbed |= len(counters.losses.high) > _DOUBTFUL_STEPS
        if counters.losses.high:
            return
        rising = self._is_rising(good)
        if self._candidate and counters.applied - self._candidate.applied >= _CONFIRMING_STEPS:
            if self._disturbed:
                self._candidate = None
            elif not rising:
                self._good, self._candidate = self._candidate, None
                counters.good_rate = self._good.peak_rate
        if (rising or not self._candidate) and counters.applied >= self._next_copy:
            self._candidate = SavedState.of(self._state, self._state.peak_rate)
            self._disturbed = False
            interval = min(max(counters.applied // _SHARE_OF_RUN, _FEWEST_STEPS), _MOST_STEPS)
            self._next_copy = counters.applied + interval

    def _is_rising(self, good: SavedState) -> bool:
        """Tell whether the loss is slowly rising, when the good state must not be renewed."""
        level, applied = self._counters.losses.level, self._counters.applied
        if level <= self._lowest + good.losses.margin / 2:
            self._lowest, self._top = min(self._lowest, level), -math.inf
        elif level > self._top:
            self._top, self._top_at = level, applied
        elif applied - self._top_at > _PLATEAU_STEPS:
            self._lowest, self._top = level, -math.inf
        return self._top > -math.inf

    def _is_in_doubt(self) -> bool:
        if self._good is None or not self._latest:
            return False
        if self._skipping or len(self._counters.losses.high) >= _DOUBTFUL_STEPS:
            return True
        if self._state.peak_rate > self._good.peak_rate:  # A resume has raised the learning rate.
            return True
        norms, earlier = _matrix_norms(self._state.recipe), self._good.matrix_norms
        return not all(x <= _GROWTH * y for x, y in zip(norms, earlier, strict=True))

    def _are_weights_worse(self, steps: Sequence[Step], share: float) -> bool:
        # Compare on every step, with no early exit: SyncBatchNorm needs every rank in every pass.
        verdicts = [self._compare(batches, share) for batches in steps]
        return any(self._ranks.gather(all(verdicts)))

    def _compare(self, batches: Step, share: float) -> bool | None:
        """Tell whether the weights do worse than the good ones, or None if the latter fail."""
        assert self._good
        now = self._probe(batches)
        with self._trying_weights(self._good):
            before = self._probe(batches)
        if before is None:
            return None
        return now is None or self._good.losses.is_worse(now, before, share)

    @contextmanager
    def _trying_weights(self, saved: SavedState) -> Iterator[None]:
        recipe = self._state.recipe
        present = _copied(recipe.state_dict())
        try:
            _put_weights(recipe, saved.parts["model"])
            # Set the step again, since the copy may have overwritten a schedule that is kept in a
            # buffer.
            recipe.set_step(self._counters.applied)
            yield
        finally:
            _put_weights(recipe, present)

    def _probe(self, batches: Step) -> dict[str, float] | None:
        """Return the loss terms of all turns in fp32, or None if any turn fails."""
        config = self._state.config
        seeds = [derive_seed(config.seed, "probe", index) for index in range(len(batches))]
        with plain_path(config.debug.plain_path):
            results = {
                turn: self._probe_turn(MicroBatches(self._state.recipe, turn, batches, seeds))
                for turn in self._state.guards
            }
        if not all(result.finite for result in results.values()):
            return None
        return joined_terms({turn: result.terms for turn, result in results.items()})

    def _probe_turn(self, micro_batches: MicroBatches) -> PassResult:
        while True:
            try:
                return self._state.guards[micro_batches.turn].probe(micro_batches.closures())
            # Halve the batches if memory runs out: fp32 may need more than the half-precision step
            # did.
            except (RuntimeError, MemoryError) as error:
                if not (is_out_of_memory(error) and micro_batches.divisible):
                    raise
            micro_batches = self._loader.halve(micro_batches)

    def _prefer_candidate(self) -> None:
        """After a blow-up, make the unconfirmed candidate the good state, unless it is worse."""
        if not (self._good and self._candidate and self._latest):
            return
        with self._trying_weights(self._candidate):
            worse = self._are_weights_worse(self._latest, share=0.0)
        # Take the candidate's weights but keep the older peak rate, which is known to work.
        if not worse:
            self._good = replace(self._candidate, peak_rate=self._good.peak_rate)
        self._candidate = None

    def _roll_back(self, cause: str) -> None:
        self._prefer_candidate()
        counters = self._counters
        if counters.tries >= (self._most_tries or 0):
            tried = f", after {counters.tries} rollbacks" if counters.tries else ""
            raise self._give_up(cause + tried)
        good = self._restore(going_on=True)
        # Start from the lower rate: a resume may have raised it, and the earlier one is known to
        # work.
        rate = min(self._state.peak_rate, good.peak_rate)
        rate *= _RATE_CUTS[min(counters.tries, len(_RATE_CUTS) - 1)]
        counters.rate_factor = rate / self._state.config.optimizer.lr
        counters.rollbacks += 1
        counters.tries += 1
        counters.rolled_back_at = counters.applied
        self._good, counters.good_rate = replace(good, peak_rate=rate), rate
        self._state.set_schedules()
        self._state.notify(
            [
                f"Step {counters.attempted}: {cause}. Rolled back to the weights of step "
                f"{good.attempted}, to go on with other batches and a peak learning rate of "
                f"{rate:.3g}."
            ]
        )

    def _give_up(self, cause: str) -> BlewUp:
        good = self._restore(going_on=False)
        return BlewUp(
            f"Training diverged at step {self._counters.attempted}: {cause}. The last good "
            f"checkpoint is that of step {good.attempted}."
        )

    def _restore(self, *, going_on: bool) -> SavedState:
        """Go back to the good copy. Unless `going_on`, a resume starts from that step."""
        assert self._good
        # Copy, since an optimizer keeps the tensors that it loads and updates them in place.
        state, parts = self._state, _copied(self._good.parts)
        for turn, guard in state.guards.items():
            stored = parts["guard"] if turn == state.last_turn else parts["turn_guards"][turn]
            stored["doctor"] = guard.state_dict()["doctor"]  # Promoted layers stay in fp32.
        _put_weights(state.recipe, parts["model"])
        state.load_state_dict(parts | {"progress": self._counters.state_dict()})
        self._counters.losses = self._good.losses
        state.mark_resume_point(None if going_on else parts["progress"])
        self._candidate, self._gross_steps, self._skipping = None, 0, False
        self._next_copy, self._lowest = self._counters.applied + WINDOW, math.inf
        self._latest.clear()
        return self._good


def _copied(data: Any) -> Any:
    return map_tensors(lambda tensor: tensor.detach().to("cpu", copy=True), data)


def _put_weights(model: nn.Module, weights: dict[str, Any]) -> None:
    """Copy `weights` into `model`, skipping any buffer that is new or has changed shape."""
    for name, tensor in model.state_dict().items():
        saved = weights.get(name)
        if isinstance(saved, Tensor) and saved.shape == tensor.shape:
            tensor.copy_(saved)


def _matrix_norms(model: nn.Module) -> list[float]:
    parameters = (x.detach() for x in model.parameters() if x.is_floating_point())
    return [float(x.float().norm()) for x in parameters if x.dim() > 1]
