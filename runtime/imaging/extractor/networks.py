"""Running the extractor's networks, each of which first proves itself on its probe."""

import zlib
from functools import cache
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np

from ptrt.runtime.core.errors import AccuracyError, BundleError
from ptrt.runtime.core.onnx_sessions import cpu_session, onnxruntime
from ptrt.runtime.imaging.extractor.inputs import COMPASS_CELLS, CUBE

SHIPPED = Path(__file__).parent
INPUT = "cells"
SIDE_MULTIPLE = 8
PROBE_TOLERANCE = 0.01  # in log-odds


def probe_input(name: str) -> np.ndarray:
    """A textured ball, as the network of this name takes it."""
    shape = (COMPASS_CELLS,) * 3 if name == "compass" else (8, 16, 16)
    z, y, x = np.indices(shape) - (np.reshape(shape, (3, 1, 1, 1)) - 1) / 2
    ball = (7 - np.sqrt(z**2 + y**2 + x**2)).clip(0, 1)
    cells = np.stack([ball * (1 + 0.5 * np.sin(x + 2 * y + 3 * z)), ball], dtype=np.float32)
    return np.stack([cells.ravel(), cells[::-1].ravel()]) if name == "compass" else cells[None]


def run(name: str, shown: np.ndarray, threads: int = 1) -> np.ndarray:
    options = onnxruntime().RunOptions()
    if name == "outliner":  # its working memory is large, and would be kept for the life of the process
        options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
    return _session(SHIPPED / f"{name}.onnx", threads).run(None, {INPUT: shown}, options)[0]


def cell_odds(name: str, cells: np.ndarray, threads: int = 1) -> np.ndarray:
    """The log-odds that each cell is brain. `cells` is [channel, z, y, x], of any size."""
    sides = np.array(cells.shape[1:])
    spare = np.maximum(sides + -sides % SIDE_MULTIPLE, CUBE) - sides
    padded = np.pad(cells, [(0, 0), *zip(spare // 2, spare - spare // 2, strict=True)])
    return run(name, padded[None], threads)[0, 0][tuple(map(slice, spare // 2, spare // 2 + sides))]


@cache
def _session(path: Path, threads: int) -> Any:
    try:
        graph = path.read_bytes()
        with np.load(path.with_suffix(".npz"), allow_pickle=False) as probe:
            expected, checksum = probe["answers"], probe["crc32"]
        if zlib.crc32(graph) != checksum:
            raise ValueError("wrong checksum")
    except (OSError, EOFError, KeyError, ValueError, BadZipFile) as error:
        raise BundleError(f"{path}: the brain extractor is damaged ({error}); install ptrt again") from error
    session = cpu_session(graph, threads=threads)
    answers = session.run(None, {INPUT: probe_input(path.stem)})[0]
    if not np.allclose(answers, expected, rtol=0, atol=PROBE_TOLERANCE):
        raise AccuracyError(f"{path}: ONNX Runtime gets the brain extractor's probe wrong; install another onnxruntime")
    return session
