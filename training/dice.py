"""Random numbers for one part of a batch, shaped to broadcast over its slices."""

import torch
from torch import Tensor


class Dice:
    """On a CPU each has its own generator, so that parts drawn on different threads stay repeatable."""

    def __init__(self, size: int, device: torch.device) -> None:
        self.size, self.device = size, device
        seed = int(torch.randint(2**62, ()))
        self._generator = torch.Generator().manual_seed(seed) if device.type == "cpu" else None

    def normal(self, *shape: int) -> Tensor:
        """[size, *shape], by default one number for each slice."""
        return torch.randn(self.size, *(shape or (1, 1, 1)), device=self.device, generator=self._generator)

    def uniform(self, *shape: int, low: float = 0, high: float = 1) -> Tensor:
        unit = torch.rand(self.size, *(shape or (1, 1, 1)), device=self.device, generator=self._generator)
        return low + (high - low) * unit

    def chance(self, probability: float) -> Tensor:
        return (self.uniform() < probability).float()

    def choose(self, odds: Tensor, count: int = 1) -> Tensor:
        """[size, count] indices into `odds`, which is one row for all slices or a row for each."""
        ladder = odds.cumsum(-1)
        chosen = torch.searchsorted(ladder, self.uniform(count) * ladder[..., -1:], right=True)
        return chosen.clamp(max=odds.shape[-1] - 1)

    def worth_computing(self, chosen: Tensor) -> bool:
        """A CPU skips what no slice was chosen for. A CUDA graph cannot branch."""
        return self.device.type != "cpu" or bool(chosen.any())
