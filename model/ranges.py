"""How large a model's intermediate values get, which decides whether FP16 can hold them."""

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode


class PeakRecorder(TorchFunctionMode):
    """Inside this context, `peak` follows the largest magnitude that any operation returns. NaN counts as infinite."""

    def __init__(self) -> None:
        super().__init__()
        self.peak = 0.0

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and result.is_floating_point() and result.numel():
            self.peak = max(self.peak, float(result.abs().max().nan_to_num(torch.inf)))
        return result
