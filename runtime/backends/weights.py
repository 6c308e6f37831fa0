"""Opening the PyTorch model of a run, a checkpoint or a bundle."""

from pathlib import Path
from typing import Any

from ptrt.runtime.bundle.manifest import MANIFEST, WEIGHTS, Bundle
from ptrt.runtime.core.errors import BundleError


def load_weights(source: Path | None, **changes: Any) -> tuple[Any, dict[str, Any]]:
    """The model and its provenance. None is the bundled model. `changes` override fields of the architecture."""
    from ptrt.model.checkpoint import CHECKPOINT, load_model

    if source is None or (source / MANIFEST).is_file():
        weights = Bundle(source).path(WEIGHTS)
    elif not (weights := source / CHECKPOINT if source.is_dir() else source).is_file():
        raise BundleError(f"{source}: holds no checkpoint; give the --out folder of `ptrt train`")
    try:
        return load_model(str(weights), **changes)
    except ValueError as error:
        raise BundleError(f"{weights}: {error}") from error
