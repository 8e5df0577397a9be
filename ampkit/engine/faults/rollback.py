"""Keeping a sound state in memory, and going back to it when a run blows up.

A high loss may come of the weights, or of a change in the objective or the data, such as a new r.
The two are told apart by running the present weights and the sound ones on the same batches.
"""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import replace

from ampkit.data.loader import NamedBatch
from ampkit.engine.distributed import Ranks
from ampkit.engine.faults.divergence import WINDOW
from ampkit.engine.loader import TrainLoader
from ampkit.engine.state import SavedState, TrainingState
from ampkit.errors import TrainingDiverged
from ampkit.guard.exceptions import is_out_of_memory
from ampkit.guard.step import StepResult

Step = Sequence[NamedBatch]  # Its micro-batches.

_RATE_CUTS = (0.5, 0.2, 0.1)  # For the first try, the second, and each one after.
_RECOVERED_STEPS = 500  # Applied since a rollback, after which the tries are counted afresh.
# A copy is taken after each twentieth of the steps so far, within these bounds.
_FEWEST_STEPS, _MOST_STEPS, _SHARE_OF_RUN = 10, 500, 20
_CONFIRMING_STEPS = 10
_DOUBTFUL_STEPS = 2  # One high loss is only a hard batch.
# The high steps, or the grossly high ones, after which the weights are put to the test. Waiting
# longer is no use: the loss may come down by itself, but on a model that is all but dead.
_HIGH_STEPS, _GROSS_STEPS = 10, 3
_PLATEAU_STEPS = 200  # With no new top, after which a slow rise has ended.
_GROWTH = 1.5  # Of a weight matrix's norm, which is how a blow-up shows before the next loss does.


class BlewUp(TrainingDiverged):
    """No try is left. The state is the newest sound one."""


class Rollback:
    """Every rank has one, and calls its methods at the same steps, unless one says otherwise."""

    def __init__(self, state: TrainingState, feed: TrainLoader, ranks: Ranks) -> None:
        self._state, self._progress, self._feed, self._ranks = state, state.progress, feed, ranks
        self._most_tries = state.config.guard.max_rollbacks
        # None while the checks are off.
        self._sound = None if self._most_tries is None else self._copy_known_state()
        self._candidate: SavedState | None = None  # Sound, if the next losses bear it out.
        # The applied step before which no candidate is taken.
        self._next_copy = self._progress.applied + _FEWEST_STEPS
        self._disturbed = False  # Whether the loss has been high since the candidate was taken.
        self._latest: deque[Step] = deque(maxlen=2)  # Applied since the last rollback.
        self._skipping = False
        self._gross_steps = 0  # In a row.
        # The level that a slow rise is measured from, the highest that it has reached, and when.
        self._lowest, self._top, self._top_at = math.inf, -math.inf, 0

    def after_step(self, batches: Step, result: StepResult) -> bool:
        """Follow the loss, and roll back if it has stayed high. Return whether it did."""
        self._skipping = not result.applied
        if self._sound is None or not result.applied:
            return False
        progress = self._progress
        self._latest.append(batches)
        loss = progress.losses.total(result.terms)
        progress.losses = progress.losses.add(loss)
        if (
            not self._sound.losses.recent
        ):  # This loss is that of the weights that the run began with.
            self._sound = replace(self._sound, losses=progress.losses)
        if progress.applied - progress.rolled_back_at > _RECOVERED_STEPS:
            progress.tries = 0
        # Against the sound state's level, since the present one follows a slow rise.
        self._gross_steps = self._gross_steps + 1 if self._sound.losses.is_gross(loss) else 0
        high_steps = len(progress.losses.high)
        lasting = high_steps >= WINDOW
        if not (lasting or high_steps == _HIGH_STEPS or self._gross_steps == _GROSS_STEPS):
            self._renew_sound_state(self._sound)
        elif self._are_weights_worse(self._latest, share=0.25):
            self._roll_back(f"the loss has blown up, to {loss:.3g}")
            return True
        elif lasting:
            progress.losses = progress.losses.at_new_level()
            self._sound, self._candidate = self._copy_known_state(), None
            self._lowest = math.inf
        return False

    def after_skips(self, batches: Step, error: TrainingDiverged) -> None:
        """The skip budget is spent. Roll back if the weights are at fault, and else raise."""
        # With no step applied, the sound state is the present one.
        if not (self._latest and self._are_weights_worse([batches], share=1.0)):
            raise error
        self._roll_back("the weights have blown up, so that step after step fails")

    def is_sound(self) -> bool:
        """Tell whether the present weights may be saved. No pass is run unless in doubt."""
        if self._is_in_doubt() and self._are_weights_worse(self._latest, share=1.0):
            return False
        self._next_copy = 0  # So that no rollback goes far behind what is saved now.
        return True

    def finish(self) -> bool:
        """Roll back if the run is ending amid a blow-up. Return whether it did."""
        if self._sound is None or self.is_sound():
            return False
        self._prefer_candidate()
        failing = any(self._ranks.gather(self._probe(self._latest[-1]) is None))
        cause = "the run has ended amid a blow-up"
        if failing or not self._sound.applied:
            raise self._give_up(f"{cause}, so these weights are not saved")
        self._roll_back(cause)
        return True

    def salvage(self) -> None:
        """After an error, go back to the sound state if the present one is not. For one rank."""
        if not (self._sound and self._is_in_doubt()):
            return
        try:
            worse = self._compare(self._latest[-1], share=1.0)
        except BaseException:  # Whatever ended the run may well come again.
            worse = None
        if worse or (worse is None and self._gross_steps):
            step = self._restore(going_on=False).attempted
            self._state.notify(
                [f"The loss was blowing up, so the weights of step {step} are kept."]
            )

    def _copy_known_state(self) -> SavedState:
        return self._state.save(self._progress.sound_rate or self._state.peak_rate)

    def _renew_sound_state(self, sound: SavedState) -> None:
        progress = self._progress
        self._disturbed |= len(progress.losses.high) > _DOUBTFUL_STEPS
        if progress.losses.high:
            return
        rising = self._is_rising(sound)
        if self._candidate and progress.applied - self._candidate.applied >= _CONFIRMING_STEPS:
            if self._disturbed:
                self._candidate = None
            elif not rising:
                self._sound, self._candidate = self._candidate, None
                progress.sound_rate = self._sound.peak_rate
        if (rising or not self._candidate) and progress.applied >= self._next_copy:
            self._candidate, self._disturbed = self._state.save(self._state.peak_rate), False
            interval = min(max(progress.applied // _SHARE_OF_RUN, _FEWEST_STEPS), _MOST_STEPS)
            self._next_copy = progress.applied + interval

    def _is_rising(self, sound: SavedState) -> bool:
        """While the level climbs the sound state stays, or it would follow a slow divergence."""
        level, applied = self._progress.losses.level, self._progress.applied
        if level <= self._lowest + sound.losses.margin / 2:
            self._lowest, self._top = min(self._lowest, level), -math.inf
        elif level > self._top:
            self._top, self._top_at = level, applied
        elif applied - self._top_at > _PLATEAU_STEPS:
            self._lowest, self._top = level, -math.inf
        return self._top > -math.inf

    def _is_in_doubt(self) -> bool:
        if self._sound is None or not self._latest:
            return False
        if self._skipping or len(self._progress.losses.high) >= _DOUBTFUL_STEPS:
            return True
        if self._state.peak_rate > self._sound.peak_rate:  # A resume has raised it.
            return True
        norms, earlier = self._state.matrix_norms(), self._sound.matrix_norms
        return not all(x <= _GROWTH * y for x, y in zip(norms, earlier, strict=True))

    def _are_weights_worse(self, steps: Sequence[Step], share: float) -> bool:
        # Not short-circuited: a synchronised batch norm needs every rank in every pass.
        verdicts = [self._compare(batches, share) for batches in steps]
        return any(self._ranks.gather(all(verdicts)))

    def _compare(self, batches: Step, share: float) -> bool | None:
        """Tell whether the weights do worse than the sound ones. None means that those fail too."""
        assert self._sound
        now = self._probe(batches)
        with self._state.trying_weights(self._sound):
            before = self._probe(batches)
        if before is None:
            return None
        return now is None or self._sound.losses.is_worse(now, before, share)

    def _probe(self, batches: Step) -> dict[str, float] | None:
        while True:
            try:
                return self._state.probe(batches)
            except (RuntimeError, MemoryError) as error:  # fp32 needs more than the run's steps.
                if not (is_out_of_memory(error) and any(len(x.indices) > 1 for x in batches)):
                    raise
            batches = [half for batch in batches for half in self._feed.halve(batch)]

    def _prefer_candidate(self) -> None:
        """A blow-up has come before the candidate was confirmed, so try it against the older."""
        if not (self._sound and self._candidate and self._latest):
            return
        with self._state.trying_weights(self._candidate):
            worse = self._are_weights_worse(self._latest, share=0.0)
        if not worse:  # Its rate has not been borne out, though.
            self._sound = replace(self._candidate, peak_rate=self._sound.peak_rate)
        self._candidate = None

    def _roll_back(self, cause: str) -> None:
        self._prefer_candidate()
        progress = self._progress
        if progress.tries >= (self._most_tries or 0):
            tried = f", after {progress.tries} rollbacks" if progress.tries else ""
            raise self._give_up(cause + tried)
        sound = self._restore(going_on=True)
        # A resume may have raised the rate, and then the earlier one is known to work.
        rate = min(self._state.peak_rate, sound.peak_rate)
        rate *= _RATE_CUTS[min(progress.tries, len(_RATE_CUTS) - 1)]
        progress.rate_factor = rate / self._state.config.optimizer.lr
        progress.rollbacks += 1
        progress.tries += 1
        progress.rolled_back_at = progress.applied
        self._sound, progress.sound_rate = replace(sound, peak_rate=rate), rate
        self._state.set_schedules()
        self._state.notify(
            [
                f"Step {progress.attempted}: {cause}. Rolled back to the weights of step "
                f"{sound.attempted}, to go on with other batches and a peak learning rate of "
                f"{rate:.3g}."
            ]
        )

    def _give_up(self, cause: str) -> BlewUp:
        sound = self._restore(going_on=False)
        return BlewUp(
            f"Training diverged at step {self._progress.attempted}: {cause}. The last good "
            f"checkpoint is that of step {sound.attempted}."
        )

    def _restore(self, *, going_on: bool) -> SavedState:
        assert self._sound
        self._state.restore(self._sound, going_on=going_on)
        self._candidate, self._gross_steps, self._skipping = None, 0, False
        self._next_copy, self._lowest = self._progress.applied + WINDOW, math.inf
        self._latest.clear()
        return self._sound
