"""What the runtime must know of a model."""

from collections.abc import Sequence
from dataclasses import dataclass

from ptrt.runtime.core.tasks import DEFAULT_TARGET, UNENHANCED, Task

IMAGE, DEVIATION = "image", "deviation"


def noise_planes(steps: int, draw_steps: int) -> int:
    """One for each step of the bridge that a draw walks, and one more if it has a latent for the whole scan."""
    return draw_steps + 1 if draw_steps else steps


@dataclass(frozen=True)
class Network:
    """The defaults are those of a bundle that is too old to have the field."""

    tasks: tuple[Task, ...]
    steps: int
    stride: int
    context_slices: int
    context_mm: float
    croppable: bool
    latent_skip: bool = False
    draw_steps: int = 0
    contrasts: tuple[str, ...] = UNENHANCED
    labels: tuple[str, ...] = UNENHANCED
    """The classifier's outputs. One more follows them, for none of these."""
    outputs: tuple[str, ...] = (IMAGE,)

    @property
    def noise_planes(self) -> int:
        return noise_planes(self.steps, self.draw_steps)

    def input_planes(self, task: Task, noisy: bool) -> dict[str, int]:
        """The channels of each of a graph's inputs."""
        noise = {"noise": self.noise_planes} if noisy else {}
        return {"stack": len(task.sources) * self.context_slices, **noise}

    def default_target(self, sources: Sequence[str]) -> str | None:
        """The only target that these sources have, else the paper's for the first, else what they lack. Never T1c."""
        targets = [task.target for task in self.tasks if set(task.sources) == set(sources)]
        if len(targets) == 1 and (targets[0] in UNENHANCED or len(self.tasks) == 1):
            return targets[0]
        return next((target for target in (DEFAULT_TARGET[sources[0]], *UNENHANCED) if target not in sources), None)
