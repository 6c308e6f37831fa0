"""What each preset trains, and how."""

from dataclasses import asdict, dataclass, replace
from typing import Any

import torch

from ptrt.model.architecture import Architecture, Levels
from ptrt.runtime.core.tasks import ALL_TASKS, CONTRASTS, PAPER_TASKS

FINE_TUNING_RATE = 0.15
FINE_TUNING_DEGRADED = 0.3
FINE_TUNING_FAINTNESS = 1.0


@dataclass(frozen=True)
class Recipe:
    architecture: Architecture
    objective: str = "rollout"
    """`rollout` trains the sampler on its own estimates; `bridge` is BBDM's one-step objective."""
    optimiser: str = "muon"
    """`muon` decays linearly over the budget; `adam` decays on a plateau."""
    learning_rate: float = 0.01
    weight_decay: float = 0.05
    batch: int = 64
    cpu_batch: int = 12
    patch: int = 112
    epochs: int = 200
    middle_slices_only: bool = False
    full_augmentation: bool = True
    """Otherwise only flips and intensity jitter."""
    degraded_share: float = 1.0
    """Of the slices, those that may get another scanner's faults."""
    split: tuple[float, float] = (0.1, 0.0)
    """The shares of subjects held out for validation and for testing."""
    detail_weight: float = 0.2
    kl_weight: float = 0.01
    lesion_share: float = 0.5
    """Of the slices, those that get planted lesions, under full augmentation."""
    faintness_weight: float = 0.0
    """Of a penalty on lesions that are drawn too faintly. A model that is adapted would trade them for SSIM."""

    def as_dict(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "Recipe":
        architecture = Architecture.from_dict(stored["architecture"])
        return cls(**{**stored, "architecture": architecture, "split": tuple(stored["split"])})

    def with_architecture(self, **changes: Any) -> "Recipe":
        return replace(self, architecture=replace(self.architecture, **changes))

    def batch_on(self, device: torch.device) -> int:
        return self.batch if device.type == "cuda" else self.cpu_batch

    def for_fine_tuning(self) -> "Recipe":
        """Gentler steps, and mostly clean slices: a trained model has its robustness already."""
        rate = FINE_TUNING_RATE * self.learning_rate
        return replace(
            self, learning_rate=rate, degraded_share=FINE_TUNING_DEGRADED, faintness_weight=FINE_TUNING_FAINTNESS
        )

    def scaled(self, width: float) -> "Recipe":
        """The same recipe with every channel count multiplied, to the nearest 16."""

        def scale(channels: int) -> int:
            return max(16, 16 * round(channels * width / 16))

        def scale_levels(levels: Levels | None) -> Levels | None:
            return replace(levels, widths=tuple(map(scale, levels.widths))) if levels else None

        shape = self.architecture
        return self.with_architecture(
            encoder=scale_levels(shape.encoder),
            denoiser=scale_levels(shape.denoiser),
            guide_width=scale(shape.guide_width),
        )


_ALL_TASKS = tuple(task.key for task in ALL_TASKS)

PRESETS = {
    "small": Recipe(
        Architecture(
            _ALL_TASKS,
            encoder=Levels((64, 128, 128), down=(1, 1, 6), up=(1, 2)),
            denoiser=Levels((32, 64), down=(0, 0), up=(1,)),
            latent_skip=True,
            draw_steps=4,
            task_kernels=True,
            labels=CONTRASTS,
        )
    ),
    "base": Recipe(
        Architecture(
            _ALL_TASKS,
            encoder=Levels((128, 256, 256, 384), down=(2, 2, 2, 4), up=(2, 2, 2)),
            denoiser=Levels((64, 128), down=(1, 1), up=(1,)),
            guide_width=64,
            latent_skip=True,
            draw_steps=4,
            task_kernels=True,
            labels=CONTRASTS,
        ),
        epochs=60,
    ),
    "paper": Recipe(
        Architecture(
            (PAPER_TASKS[0].key,),
            encoder=Levels((64, 128), down=(1, 2), up=(1,)),
            denoiser=Levels((128, 512, 1024), down=(2, 2, 2), up=(3, 3)),
            bbdm_denoiser=True,
            context_slices=1,
            variance=1.0,
            labels=CONTRASTS,
        ),
        objective="bridge",
        optimiser="adam",
        learning_rate=1e-4,
        weight_decay=0.0,
        batch=4,
        cpu_batch=4,
        patch=192,
        epochs=100,
        middle_slices_only=True,
        full_augmentation=False,
        split=(200 / 1250, 50 / 1250),
    ),
}
