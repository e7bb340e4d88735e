"""Pictures: their size from the header, their pixels on demand."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps

from qvltrain.errors import RowError

MAX_ASPECT_RATIO = 200


def fit_size(height: int, width: int, unit: int, min_tokens: float, max_tokens: float) -> tuple[int, int]:
    """Sides in multiples of `unit` pixels, near the original and within the token budget, as ms-swift picks them."""
    if max(height, width) > MAX_ASPECT_RATIO * min(height, width):
        raise RowError(f"it is {width}×{height}; one side may be at most {MAX_ASPECT_RATIO} times the other")
    rows, columns = max(1, round(height / unit)), max(1, round(width / unit))
    if rows * columns > max_tokens:
        shrink = math.sqrt(height * width / (max_tokens * unit**2))
        rows, columns = (min(int(max_tokens), max(1, math.floor(side / shrink / unit))) for side in (height, width))
    elif rows * columns < min_tokens:
        grow = math.sqrt(min_tokens * unit**2 / (height * width))
        rows, columns = (math.ceil(side * grow / unit) for side in (height, width))
    return rows * unit, columns * unit


@dataclass(frozen=True)
class Picture:
    path: Path
    source_size: tuple[int, int]  # height and width, upright
    size: tuple[int, int]

    def load(self) -> np.ndarray:
        with _opened(self.path) as image:
            ImageOps.exif_transpose(image, in_place=True)
            if image.size[::-1] != self.source_size:
                raise RowError("its size changed after it was indexed")
            colour = image if image.mode == "RGB" else image.convert("RGB")
            return np.asarray(colour.resize(self.size[::-1], Image.Resampling.BICUBIC))[None]


def open_picture(reference: object, folder: Path, unit: int, min_tokens: int, max_tokens: int) -> Picture:
    if not isinstance(reference, str) or not reference:
        raise RowError(f"images: expected a path, got {reference!r}")
    path = Path(reference) if Path(reference).exists() else folder / reference
    with _opened(path) as image:
        width, height = image.size
        # Asking a PNG for EXIF data that it has not announced would decode it.
        if "exif" in image.info and image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8):
            width, height = height, width
        return Picture(path, (height, width), fit_size(height, width, unit, min_tokens, max_tokens))


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    try:
        with Image.open(path) as image:
            yield image
    except FileNotFoundError:
        raise RowError(f"picture {path}: no such file") from None
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise RowError(f"picture {path}: {error}") from None
