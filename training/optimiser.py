"""One training step: gradients, Muon or Adam, and the moving average. On a GPU it replays as a CUDA graph."""

import copy
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

import torch
from torch import Tensor

from ptrt.model.task_layers import TASK_ROWS
from ptrt.runtime.core.tasks import Task
from ptrt.training.presets import Recipe
from ptrt.training.task_terms import TaskTerms

MUON_MOMENTUM = 0.95
MUON_MIN_CHANNELS = 16
ADAM_SHARE_OF_MUON_RATE = 0.15
BOOSTED_RATE = 0.002  # the gains of task constants suit fine-tuning, and shrink as the rate rises above this
SLOT_RATE_GAIN = 3.0  # few steps draw any one source of any one target
SIDE_WEIGHT = 0.05  # small, so that it takes little of the norm that gradients are clipped to
EMA_DECAY = 0.999
EAGER_STEPS = 3  # cuDNN picks its kernels in these, which it cannot do under capture


def orthogonalise(matrices: Tensor) -> Tensor:
    """Five Newton-Schulz steps on a batch, with the coefficients of Jordan et al., Muon, 2024."""
    tall = matrices.shape[1] > matrices.shape[2]
    x = matrices.mT if tall else matrices
    x = x / (x.norm(dim=(1, 2), keepdim=True) + 1e-12)
    # Each step multiplies x by a polynomial of its Gram matrix, so all five can work on that smaller matrix.
    gram, identity = x @ x.mT, torch.eye(x.shape[1], device=x.device)
    product = None
    for step in range(5):
        factor = torch.baddbmm(gram, gram, gram, beta=-4.7750, alpha=2.0315).add_(identity, alpha=3.4445)
        product = factor if product is None else factor @ product
        gram = factor @ gram @ factor if step < 4 else gram
    x = product @ x
    return x.mT if tall else x


@cache
def uses_bfloat16(device: torch.device) -> bool:
    """Only where the hardware has it; emulation is slower than FP32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.cpu._is_avx512_bf16_supported()


@cache
def _workers(count: int, threads_each: int) -> ThreadPoolExecutor:
    def limit_threads() -> None:
        torch.get_num_threads()  # a thread's first call takes the process's setting, which must not come later
        torch.set_num_threads(threads_each)

    return ThreadPoolExecutor(count, initializer=limit_threads)


class Optimiser:
    """torch.optim.Muon takes neither convolutions nor a rate that changes inside a CUDA graph, hence this one."""

    def __init__(self, model: Any, recipe: Recipe) -> None:
        self.model, self.recipe = model, recipe
        self.average = copy.deepcopy(model).requires_grad_(False)
        learning = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
        self.parameters: list[Tensor] = list(learning.values())
        self._averages: list[Tensor] = [self.average.get_parameter(name) for name in learning]
        self.device = self.parameters[0].device
        self.rate, self.steps, self.skipped = (torch.zeros((), device=self.device) for _ in range(3))

        by_shape: dict[torch.Size, list[Tensor]] = defaultdict(list)
        others: list[Tensor] = []
        shape = recipe.architecture
        by_task = [parameter for name, parameter in learning.items() if name.endswith(TASK_ROWS)]
        self.terms, self._boost = None, min(1.0, BOOSTED_RATE / recipe.learning_rate)
        if by_task and (shape.task_kernels or len(by_task) == len(learning)):
            self.terms = TaskTerms(by_task, [Task.from_key(key) for key in shape.tasks], self._boost)
            others.append(self.terms.change)
        for parameter in self.parameters:
            if self.terms and any(parameter is row for row in by_task):
                continue
            is_matrix = parameter.ndim == 4 and min(parameter.shape[:2]) >= MUON_MIN_CHANNELS
            (by_shape[parameter.shape] if is_matrix and recipe.optimiser == "muon" else others).append(parameter)
        self.groups = list(by_shape.values())
        self.momenta = [torch.zeros(len(group), *group[0].shape, device=self.device) for group in self.groups]
        self.adam_rate, self.slot_rate = (torch.zeros((), device=self.device) for _ in range(2))
        slots = {parameter for name, parameter in learning.items() if name.endswith("slot_weight")}
        groups: list[dict[str, Any]] = [
            {"params": [p for p in others if p not in slots]},
            {"params": [p for p in others if p in slots], "lr": self.slot_rate},
        ]
        betas = (0.9, 0.99 if self.groups else 0.999)
        self.adam = torch.optim.Adam(groups, self.adam_rate, betas, 1e-10, fused=True, capturable=self.rate.is_cuda)
        for parameter in others:  # made now, so that they can be restored before the first step
            moments = {name: torch.zeros_like(parameter) for name in ("exp_avg", "exp_avg_sq")}
            self.adam.state[parameter] = {"step": torch.zeros((), device=self.device), **moments}

    def set_rate(self, share: float) -> None:
        rate = share * self.recipe.learning_rate
        self.rate.fill_(rate)
        self.adam_rate.fill_(rate * ADAM_SHARE_OF_MUON_RATE if self.groups else rate)
        self.slot_rate.copy_(self.adam_rate * max(1.0, self._boost * SLOT_RATE_GAIN))

    def tensors(self) -> dict[str, Tensor]:
        """Everything that a resumed run must restore, by name. Copy into these to restore it."""
        adam = [tensor for state in self.adam.state.values() for tensor in state.values()]
        everything = [*self.parameters, *self._averages, *self.momenta, *adam, self.steps, self.skipped]
        return {str(index): tensor.detach() for index, tensor in enumerate(everything)}

    def step(self, *compute_losses: Callable[[], Tensor], beside: Callable[[], Tensor] | None = None) -> Tensor:
        """Descend the mean of the losses. A CPU gives each its own threads, which beats sharing small layers.

        `beside` is the loss of other weights. It is descended too, and left out of the result.
        """

        def differentiate(compute_loss: Callable[[], Tensor]) -> tuple[Tensor, Tensor]:
            # In PyTorch 2.9, a weight cached under no_grad gets no gradient later in the step.
            with torch.autocast(self.device.type, torch.bfloat16, uses_bfloat16(self.device), cache_enabled=False):
                loss = compute_loss()
            gradients = torch.autograd.grad(loss, self.parameters, materialize_grads=True)
            return loss.detach(), torch.cat([gradient.flatten() for gradient in gradients])

        side = [lambda: SIDE_WEIGHT * beside()] if beside else []
        threads = torch.get_num_threads() if self.device.type == "cpu" else 1
        workers = min(threads, len(compute_losses))
        run = _workers(workers, threads // workers).map if workers > 1 else map
        losses, (flat, *others) = zip(*run(differentiate, [*compute_losses, *side]), strict=True)
        for other in others:
            flat += other
        self._update(flat.div_(len(compute_losses)))
        return torch.stack(losses[: len(compute_losses)]).mean()

    @torch.no_grad()
    def _update(self, flat: Tensor) -> None:
        # A graph cannot branch, so a non-finite step is counted and given no gradient.
        norm = flat.norm()
        self.skipped += ~norm.isfinite()
        flat = flat.nan_to_num_(0, 0, 0).mul_(norm.isfinite() / norm.nan_to_num(1).clamp(min=1))
        pieces = flat.split([parameter.numel() for parameter in self.parameters])
        gradient_of = {p: piece.view(p.shape) for p, piece in zip(self.parameters, pieces, strict=True)}

        for group, momentum in zip(self.groups, self.momenta, strict=True):
            gradient = torch.stack([gradient_of[parameter] for parameter in group])
            momentum.lerp_(gradient, 1 - MUON_MOMENTUM)
            direction = orthogonalise(gradient.lerp_(momentum, MUON_MOMENTUM).flatten(2)).reshape(gradient.shape)
            torch._foreach_mul_(group, 1 - self.rate * self.recipe.weight_decay)
            torch._foreach_sub_(group, list(direction.float() * self.rate))
        if self.terms:
            gradient_of[self.terms.change] = self.terms.gradient(gradient_of)
        for parameter in self.adam.state:
            parameter.grad = gradient_of[parameter]
        self.adam.step()
        if self.terms:
            self.terms.apply()

        self.steps += 1
        forget = (20 / (self.steps + 19)).clamp(min=1 - EMA_DECAY)
        change = torch._foreach_sub(self.parameters, self._averages)
        torch._foreach_mul_(change, forget)
        torch._foreach_add_(self._averages, change)


class Replayed:
    """Calls a step; on a GPU, captures it after a few calls and replays it from then on."""

    def __init__(self, step: Callable[[], Tensor], device: torch.device) -> None:
        self._step, self._calls = step, 0
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def __call__(self) -> Tensor:
        if self._stream is None:
            return self._step()
        self._calls += 1
        if self._calls <= EAGER_STEPS:
            self._stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self._stream), torch.backends.cudnn.flags(True, benchmark=True):
                loss = self._step()
            torch.cuda.synchronize()
            return loss
        if self._calls == EAGER_STEPS + 1:
            self._graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self._graph, stream=self._stream), torch.backends.cudnn.flags(True, benchmark=True):
                self._loss = self._step()
        self._graph.replay()
        return self._loss
