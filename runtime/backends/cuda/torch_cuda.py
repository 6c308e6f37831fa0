"""The PyTorch model with each layer as one fused FP16 Triton kernel, replayed as a CUDA graph."""

from types import SimpleNamespace
from typing import Any

from ptrt.runtime.backends.base import Settings
from ptrt.runtime.backends.cuda.gpu import Gpu
from ptrt.runtime.backends.cuda.replay import Bucket, Lane, Launch, ReplayBackend
from ptrt.runtime.backends.cuda.starting import starting
from ptrt.runtime.backends.reference import load_torch_model
from ptrt.runtime.bundle.manifest import Bundle
from ptrt.runtime.core.errors import BackendUnavailable, require


class TorchCudaBackend(ReplayBackend):
    name = "torch-cuda"

    def __init__(self, bundle: Bundle, settings: Settings, gpu: Gpu | None = None) -> None:
        with starting(gpu, settings.gpu) as gpu:
            self._torch = require("torch", "train", self.name)
            if not self._torch.cuda.is_available():
                raise BackendUnavailable(f"{self.name}: this PyTorch cannot use the GPU; install its CUDA build")
            require("triton", "train", self.name)
            from ptrt.runtime.backends.cuda.triton_conv import fuse

            super().__init__(bundle, settings, gpu)
            self._device = self._torch.device("cuda", settings.gpu)
            self._model: Any = fuse(load_torch_model(bundle), self._device)
        self._pools: dict[int, Any] = {}

    def _enqueuer(self, lane: Lane, bucket: Bucket) -> Launch:
        torch = self._torch
        inputs = {name: self._view(*place) for name, place in lane.tensors(bucket).items()}
        outputs = [inputs.pop(name) for name in self.network.outputs]
        task = torch.tensor(self.network.tasks.index(bucket.graph.task))
        stream = torch.cuda.ExternalStream(lane.stream, self._device)
        # A graph keeps using the memory that it was captured with, so no other lane or caller may be given it.
        if lane.stream not in self._pools:
            self._pools[lane.stream] = torch.cuda.MemPool()
        pool = self._pools[lane.stream]

        def run() -> None:
            with torch.inference_mode(), torch.cuda.stream(stream):
                halves = {name: tensor.half() for name, tensor in inputs.items()}
                answers = self._model.outputs(task=task, **halves, with_deviation=len(outputs) > 1)
                for output, answer in zip(outputs, answers, strict=True):
                    output.copy_(answer)

        def enqueue() -> None:
            with torch.cuda.use_mem_pool(pool, self._device):
                run()

        try:
            run()  # uploads this task's constants, which must not land in the pool, where graphs would overwrite them
            enqueue()  # the pool's blocks split differently once it is full, and capture must not make it grow
        except Exception as error:  # Triton's compiler and PyTorch's allocator raise many types
            cause = " ".join(str(error).split())[:300]
            raise BackendUnavailable(f"{self.name} cannot run here ({cause}); choose another --backend") from error
        return enqueue

    def _view(self, address: int, shape: tuple[int, ...]) -> Any:
        interface = {"data": (address, False), "shape": shape, "typestr": "<f4", "version": 2}
        return self._torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device=self._device)

    def _release(self) -> None:
        self._model = self._torch.nn.Module()
        self._pools.clear()
