"""What the runtime must know of a model."""

from collections.abc import Sequence
from dataclasses import dataclass

from ptrt.runtime.core.tasks import DEFAULT_TARGET, UNENHANCED, Task

IMAGE, DEVIATION = "image", "deviation"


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
    contrasts: tuple[str, ...] = UNENHANCED
    labels: tuple[str, ...] = UNENHANCED
    """The classifier's outputs. One more follows them, for none of these."""
    outputs: tuple[str, ...] = (IMAGE,)

    def input_planes(self, task: Task, noisy: bool) -> dict[str, int]:
        """The channels of each of a graph's inputs."""
        return {"stack": len(task.sources) * self.context_slices, **({"noise": self.steps} if noisy else {})}

    def default_target(self, sources: Sequence[str]) -> str | None:
        """The only target that these sources have, else the paper's for the first, else what they lack. Never T1c."""
        targets = [task.target for task in self.tasks if set(task.sources) == set(sources)]
        if len(targets) == 1 and (targets[0] in UNENHANCED or len(self.tasks) == 1):
            return targets[0]
        return next((target for target in (DEFAULT_TARGET[sources[0]], *UNENHANCED) if target not in sources), None)
