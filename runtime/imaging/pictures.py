"""Drawing axial slices. Every picture that ptrt makes has the front at the top and the patient's left on the left."""

from collections.abc import Sequence
from io import BytesIO

import numpy as np
from PIL import Image, ImageDraw

from ptrt.runtime.imaging.geometry import axial_spacing, axial_view, bounding_box

CAPTION_HEIGHT = 18
GAP = 6
WHITE_PERCENTILE = 99.5


def windowed(plane: np.ndarray) -> np.ndarray:
    """From 0 to 1, with white just below the brightest tissue."""
    plane = _finite(plane)
    return np.clip(plane / (np.percentile(plane[plane > 0], WHITE_PERCENTILE) if (plane > 0).any() else 1), 0, 1)


def draw_slice(plane: np.ndarray, spacing: Sequence[float], zoom: float) -> Image.Image:
    """`plane` is [y, x] or [y, x, colour] in RAS, from 0 to 1. `spacing` is its mm, and `zoom` is pixels per mm."""
    height, width = (max(1, round(zoom * mm * side)) for mm, side in zip(spacing, plane.shape[:2], strict=True))
    picture = Image.fromarray(np.rint(255 * plane[::-1]).astype(np.uint8))
    return picture.resize((width, height), Image.Resampling.BICUBIC)


def png_bytes(picture: Image.Image) -> bytes:
    encoded = BytesIO()
    picture.save(encoded, "PNG", compress_level=3)
    return encoded.getvalue()


def picture_grid(
    rows: Sequence[Sequence[np.ndarray]],
    captions: Sequence[str],
    zoom: float = 1.5,
    spacing: Sequence[float] = (1, 1),
    labels: Sequence[str] = (),
) -> bytes:
    """A PNG of [y, x] slices in RAS, each in a window of its own, with captions for columns and labels for rows."""
    tiles = [[draw_slice(windowed(plane), spacing, zoom) for plane in row] for row in rows]
    width, height = (max(tile.size[axis] for row in tiles for tile in row) + GAP for axis in (0, 1))
    sheet = Image.new("L", (width * len(captions), CAPTION_HEIGHT + height * len(rows)))
    for column, caption in enumerate(captions):
        ImageDraw.Draw(sheet).text((column * width + GAP, 2), caption, fill=255, font_size=13)
    for row, drawn in enumerate(tiles):
        for column, tile in enumerate(drawn):
            sheet.paste(tile, (column * width + GAP // 2, CAPTION_HEIGHT + row * height))
    for row, label in enumerate(labels):
        ImageDraw.Draw(sheet).text((GAP, CAPTION_HEIGHT + row * height), label, fill=255, font_size=13)
    return png_bytes(sheet)


def scan_picture(volumes: dict[str, np.ndarray], affine: np.ndarray, zoom: float = 1.5) -> bytes:
    """Volumes on one grid, by caption, at three levels. The last one's non-zero voxels frame the view."""
    views = [axial_view(volume.reshape(volume.shape[:3]), affine) for volume in volumes.values()]
    z, y, x = bounding_box(views[-1] != 0)
    rows = []
    for share in (0.4, 0.55, 0.7):
        planes = [_finite(view[z.start + int(share * (z.stop - z.start)), y, x]) for view in views]
        rows.append([plane - np.percentile(plane, 0.1) for plane in planes])
    return picture_grid(rows, list(volumes), zoom, axial_spacing(affine)[1:].tolist())


def _finite(plane: np.ndarray) -> np.ndarray:
    return np.nan_to_num(plane.astype(np.float32), posinf=0, neginf=0)
