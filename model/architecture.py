"""The shape of a model, as plain data that checkpoints and bundles store."""

from dataclasses import dataclass
from typing import Any

from ptrt.runtime.core.network import noise_planes


@dataclass(frozen=True)
class Levels:
    """A U-Net's levels, finest first."""

    widths: tuple[int, ...]
    down: tuple[int, ...]
    """Blocks at each level on the way down."""
    up: tuple[int, ...]
    """Blocks at each level but the coarsest on the way up."""


@dataclass(frozen=True)
class Architecture:
    tasks: tuple[str, ...]
    encoder: Levels | None
    """None makes a plain BBDM, with no guidance."""
    denoiser: Levels
    bbdm_denoiser: bool = False
    """BBDM's own U-Net, with GroupNorm and attention, in place of plain convolutions."""
    guide_width: int = 32
    latent_skip: bool = False
    """Whether noise of the prior's σ is added straight to a draw, so that σ has learnt the size of the error."""
    draw_steps: int = 0
    """Of the second bridge, which has one latent for the whole scan. With none, a draw has one for each pixel."""
    context_slices: int = 5
    context_mm: float = 2.0
    variance: float = 0.005
    """BBDM's s."""
    steps: int = 4
    task_kernels: bool = False
    """Whether the encoder's first and last kernels depend on the task, which several sources need."""
    labels: tuple[str, ...] = ("t1", "t2", "flair")
    """The contrasts that the classifier knows. It has one more output, for none of them."""

    @property
    def stride(self) -> int:
        """Slices must be a multiple of this on each side."""
        return 2 ** max(len(levels.widths) for levels in (self.encoder, self.denoiser) if levels)

    @property
    def noise_planes(self) -> int:
        return noise_planes(self.steps, self.draw_steps)

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "Architecture":
        def levels(fields: dict[str, list[int]] | None) -> Levels | None:
            return Levels(**{name: tuple(values) for name, values in fields.items()}) if fields else None

        parts: dict[str, Any] = {name: levels(stored[name]) for name in ("encoder", "denoiser")}
        names: dict[str, Any] = {name: tuple(stored[name]) for name in ("tasks", "labels") if name in stored}
        return cls(**{**stored, **parts, **names})
