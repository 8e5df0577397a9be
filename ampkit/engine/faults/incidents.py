"""Incident files: all that it takes to run a faulty step again, on any machine."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from ampkit import outputs
from ampkit.engine.checkpoint import read_stored, serialise
from ampkit.errors import UsageError
from ampkit.formats import Format
from ampkit.guard.spikes import no_history

log = logging.getLogger(__name__)

FORMAT = Format("incident", [lambda incident: incident | {"spikes": no_history()}])
_MEGABYTE = 10**6
_LEFT_OUT = object()

Incident = dict[str, Any]
_CONTENT = {
    **dict.fromkeys(("batches", "ids", "seeds", "promoted"), list),
    **dict.fromkeys(("config", "prepared", "model", "spikes"), dict),
    **dict.fromkeys(("turn", "precision", "device", "report"), str),
    **dict.fromkeys(("step", "applied"), int),
    "scale": float,
}


def save_incident(incident: Incident, folder: Path, most_megabytes: float) -> Path | None:
    """Write `incident` if it fits. Delete older ones for room, but keep the run's first."""
    if not most_megabytes:
        return None
    raw = serialise(FORMAT.stamp(incident))
    path = folder / f"step-{incident['step']:08}-{incident['turn']}.pt"
    others = sorted(x for x in folder.glob("step-*.pt") if x != path and outputs.was_written(x))
    room = most_megabytes * _MEGABYTE - len(raw) - sum(x.stat().st_size for x in others[:1])
    if room < 0:
        log.warning(
            "Incidents no longer fit in guard.incident_mb=%g, so none is saved.", most_megabytes
        )
        return None
    try:
        for other in reversed(others[1:]):
            room -= other.stat().st_size
            if room < 0:
                outputs.remove(other)
        outputs.write(path, raw)
    except (UsageError, OSError) as error:
        log.warning("The incident is not saved, and training goes on. %s", error)
        return None
    return path


def load_incident(path: Path) -> Incident:
    return read_stored(path, FORMAT, _CONTENT)


def storable(value: Any) -> Any:
    """Return a batch without any Python objects, which could not be loaded safely."""
    if isinstance(value, Tensor):
        return value.detach().cpu()
    if isinstance(value, Mapping):
        return {
            k: x
            for k, x in zip(value, map(storable, value.values()), strict=True)
            if x is not _LEFT_OUT
        }
    if isinstance(value, list | tuple):
        parts = list(map(storable, value))
        return _LEFT_OUT if any(part is _LEFT_OUT for part in parts) else parts
    return value if value is None or type(value) in (bool, int, float, str) else _LEFT_OUT
