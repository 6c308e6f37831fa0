"""Reading exactly the voxels that a header promises, so that a small file cannot claim much memory."""

import math
from io import BytesIO
from pathlib import Path
from typing import Any

import numpy as np
from isal import igzip

MAX_PADDING_BYTES = 512
GZIP_MAGIC = b"\x1f\x8b"


class Content(BytesIO):
    """A file's bytes. It has no name to tell whether they are compressed."""


def open_stream(stored: str | Path | Content) -> Any:
    if isinstance(stored, Content):
        stream = BytesIO(content := stored.getvalue())
        return igzip.open(stream) if content.startswith(GZIP_MAGIC) else stream
    return igzip.open(stored) if str(stored).lower().endswith("gz") else Path(stored).open("rb")


def read_array(stream: Any, shape: tuple[int, ...], dtype: np.dtype, padding: int = MAX_PADDING_BYTES) -> np.ndarray:
    """The first axis runs fastest. It reads to the end of the stream, so that gzip checks its CRC."""
    voxels: Any = np.empty(math.prod(shape), dtype)
    if (found := stream.readinto(voxels.view(np.uint8))) != voxels.nbytes:
        raise EOFError(f"{found:,} of {voxels.nbytes:,} bytes of voxels are there")
    if len(stream.read(padding + 1)) > padding:
        raise ValueError("there is more data than its header describes")
    return voxels.reshape(shape, order="F")
