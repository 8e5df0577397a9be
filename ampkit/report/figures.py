"""Matplotlib figures that accept any dtype and mark NaN and inf. None of them uses pyplot."""

import functools
import io
from collections.abc import Mapping, Set
from typing import Any

import numpy as np
import torch
from matplotlib import font_manager
from matplotlib.figure import Figure
from matplotlib.image import imread
from numpy.typing import NDArray

NAN_COLOUR = (1.0, 0.0, 0.0, 1.0)
INF_COLOUR = (1.0, 0.0, 1.0, 1.0)

# matplotlib's default font, then the CJK fonts that ship with Linux, macOS and Windows.
_FAMILIES = (
    *("DejaVu Sans", "Noto Sans CJK JP", "Hiragino Sans", "Apple SD Gothic Neo"),
    *("Yu Gothic", "Microsoft YaHei", "Malgun Gothic"),
)
_MAX_LABEL_CHARACTERS = 40
_WIDTH = 9.0  # Inches.
# A cell can be narrower than a pixel, so up to this many non-finite cells also get a marker.
_MARKED_CELLS = 200


def lettering(text: str) -> dict[str, Any]:
    """Return the matplotlib `Text` properties that draw a user's text literally.

    A character that no installed font has is written as its code point. Long text is truncated.
    """
    fonts = _fonts()
    shown = ""
    for character in text:
        in_a_font = any(ord(character) in code_points for code_points in fonts.values())
        shown += character if character.isprintable() and in_a_font else f"U+{ord(character):04X}"
    if len(shown) > _MAX_LABEL_CHARACTERS:
        shown = f"{shown[: _MAX_LABEL_CHARACTERS - 1]}…"
    return {"text": shown, "fontfamily": list(fonts), "parse_math": False}


@functools.cache
def _fonts() -> dict[str, Set[int]]:
    """Map each installed font of `_FAMILIES` to the code points that it can draw."""
    installed = set(font_manager.get_font_names())
    return {
        name: font_manager.get_font(font_manager.findfont(name)).get_charmap().keys()
        for name in _FAMILIES
        if name in installed
    }


def as_array(value: Any) -> NDArray[np.float64]:
    """Convert a tensor, array or list to float64. Complex values become their magnitudes.

    TensorBoard's own conversion passes bf16 through fp16, which overflows.
    """
    if isinstance(value, torch.Tensor):
        return (value.abs() if value.is_complex() else value).detach().cpu().double().numpy()
    if isinstance(value, list | tuple):
        return np.array([as_array(element) for element in value], dtype=np.float64)
    return np.asarray(np.abs(value) if np.iscomplexobj(value) else value, dtype=np.float64)


def heatmaps(
    panels: Mapping[str, Any],
    *,
    xlabel: str,
    ylabel: str,
    extent: tuple[float, float, float, float] | None = None,
) -> Figure:
    """Draw (rows, columns) arrays one above another, on one colour scale."""
    arrays = {title: _matrix(as_array(values)) for title, values in panels.items()}
    finite = np.concatenate([array[np.isfinite(array)] for array in arrays.values()])
    low, high = (finite.min(), finite.max()) if finite.size else (0.0, 1.0)
    figure = Figure(figsize=(_WIDTH, 0.8 + 2.2 * len(arrays)), layout="constrained")
    axes = figure.subplots(len(arrays), sharex=True, squeeze=False)[:, 0]
    for axis, (title, array) in zip(axes, arrays.items(), strict=True):
        box = extent or (-0.5, array.shape[1] - 0.5, -0.5, array.shape[0] - 0.5)
        place: dict[str, Any] = {"origin": "lower", "aspect": "auto", "extent": box}
        image = axis.imshow(array, vmin=low, vmax=high, interpolation="nearest", **place)
        for bad, colour in ((np.isnan(array), NAN_COLOUR), (np.isinf(array), INF_COLOUR)):
            if bad.any():
                axis.imshow(bad[..., None] * np.array(colour), interpolation="nearest", **place)
                rows, columns = (cells[:_MARKED_CELLS] + 0.5 for cells in np.nonzero(bad))
                x = box[0] + columns / array.shape[1] * (box[1] - box[0])
                y = box[2] + rows / array.shape[0] * (box[3] - box[2])
                axis.scatter(x, y, s=9, color=colour, marker="s")
        axis.set_title(_with_count(title, array), parse_math=False, fontsize=10)
        axis.set_ylabel(ylabel)
    axes[-1].set_xlabel(xlabel)
    # Fit the shared x axis to the widest panel, which the last panel's limits might crop.
    if not extent:
        axes[-1].set_xlim(-0.5, max(array.shape[1] for array in arrays.values()) - 0.5)
    figure.colorbar(image, ax=list(axes), pad=0.01)
    return figure


def line_curves(
    curves: Mapping[str, Any], seconds: float, ylabel: str, *, gap: float | None = None
) -> Figure:
    """Plot curves over time. Values equal to `gap` are not drawn; NaN and inf get a red line."""
    figure = Figure(figsize=(_WIDTH, 3.2), layout="constrained")
    axis = figure.subplots()
    for name, curve in curves.items():
        values = as_array(curve)
        time = np.linspace(0, seconds, len(values), endpoint=False)
        shown = np.where(values == gap, np.nan, values)
        axis.plot(time, shown, label=_with_count(name, values), linewidth=1.3)
        for moment in time[~np.isfinite(values)][:_MARKED_CELLS]:
            axis.axvline(moment, color=NAN_COLOUR, linewidth=0.8)
    axis.set(xlabel="Seconds", ylabel=ylabel, xlim=(0, seconds))
    figure.legend(loc="outside upper center", ncols=len(curves), frameon=False)
    return figure


def encode_figure(figure: Figure, format: str = "png") -> bytes:
    """Return the bytes of a .png, .svg or .pdf file."""
    buffer = io.BytesIO()
    figure.savefig(buffer, format=format)
    return buffer.getvalue()


def render(figure: Figure) -> NDArray[np.uint8]:
    """Return (height, width, 3) pixels."""
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", pil_kwargs={"compress_level": 0})
    buffer.seek(0)
    return np.round(255 * imread(buffer)[..., :3]).astype(np.uint8)


def _matrix(array: NDArray[np.float64]) -> NDArray[np.float64]:
    if array.ndim > 2 and set(array.shape[:-2]) == {1}:
        array = array.reshape(array.shape[-2:])
    if array.ndim != 2 or array.size == 0:
        raise ValueError(f"expected one matrix, but got shape {array.shape}")
    return array


def _with_count(title: str, array: NDArray[np.float64]) -> str:
    """Append the numbers of NaN and inf values to a title, if there are any."""
    counts = {"NaN (red)": np.isnan(array).sum(), "inf (magenta)": np.isinf(array).sum()}
    return "   ".join([title, *(f"{n} {kind}" for kind, n in counts.items() if n)]).strip()
