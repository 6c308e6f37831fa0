"""Grids of axial slices as PNG."""

from collections.abc import Sequence
from io import BytesIO

import numpy as np
from PIL import Image, ImageDraw

from ptrt.runtime.imaging.geometry import axial_spacing, axial_view, bounding_box, resample

CAPTION_HEIGHT = 18
GAP = 6


def picture_grid(rows: Sequence[Sequence[np.ndarray]], captions: Sequence[str], zoom: float = 1.5) -> bytes:
    """Each slice is [y, x] in RAS with square pixels, and is shown anterior up, with the patient's left on the left."""
    height, width = (round(zoom * max(plane.shape[axis] for row in rows for plane in row)) + GAP for axis in (0, 1))
    sheet = Image.new("L", (width * len(captions), CAPTION_HEIGHT + height * len(rows)))
    for column, caption in enumerate(captions):
        ImageDraw.Draw(sheet).text((column * width + GAP, 2), caption, fill=255, font_size=13)
    for row, planes in enumerate(rows):
        for column, plane in enumerate(planes):
            white = np.percentile(plane[plane > 0], 99.5) if (plane > 0).any() else 1
            tile = Image.fromarray((255 * np.clip(plane[::-1] / white, 0, 1)).astype(np.uint8))
            tile = tile.resize((round(zoom * tile.width), round(zoom * tile.height)), Image.Resampling.BICUBIC)
            sheet.paste(tile, (column * width + GAP // 2, CAPTION_HEIGHT + row * height))
    encoded = BytesIO()
    sheet.save(encoded, "PNG", compress_level=3)
    return encoded.getvalue()


def scan_picture(volumes: dict[str, np.ndarray], affine: np.ndarray, zoom: float = 1.5) -> bytes:
    """Volumes on one grid, by caption, at three levels. The last one's non-zero voxels frame the view."""
    views = [axial_view(volume.reshape(volume.shape[:3]), affine) for volume in volumes.values()]
    z, y, x = bounding_box(views[-1] != 0)
    size = tuple(np.ceil(axial_spacing(affine)[1:] * views[0][0, y, x].shape).astype(int))
    rows = []
    for share in (0.4, 0.55, 0.7):
        level = z.start + int(share * (z.stop - z.start))
        planes = [np.nan_to_num(view[level, y, x].astype(np.float32), posinf=0, neginf=0) for view in views]
        rows.append([resample((plane - np.percentile(plane, 0.1))[None], (1, *size))[0] for plane in planes])
    return picture_grid(rows, list(volumes), zoom)
