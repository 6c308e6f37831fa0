"""Other ways to run the same weights, each set up as its own documentation recommends."""

import logging
import platform
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from ptrt.runtime.backends.base import Backend, Settings, clear_around
from ptrt.runtime.backends.cpu.compiler import host_targets
from ptrt.runtime.backends.reference import load_torch_model
from ptrt.runtime.bundle.graphs import FP16, FP32, Graph
from ptrt.runtime.bundle.manifest import Bundle
from ptrt.runtime.core.errors import BackendUnavailable, require
from ptrt.runtime.core.network import IMAGE
from ptrt.runtime.core.onnx_sessions import onnxruntime, session_options
from ptrt.runtime.core.tasks import Task
from ptrt.runtime.imaging.draws import Draw
from ptrt.runtime.imaging.slices import Slices, Window


def whole_slices(slices: Slices, batch: int) -> list[Window]:
    count, height, width = slices.mask.shape
    return Window(slice(0, count), slice(0, height), slice(0, width)).split(batch)


class Peer(Backend):
    """Runs window after window, and is spared ptrt's checks."""

    name = "peer"
    call: Callable[[np.ndarray], np.ndarray]

    def windows(self, slices: Slices) -> list[Window]:
        return self._crops(slices, self.batch)

    def _compute(self, graph: Graph, slices: Slices, windows: list[Window], draw: Draw | None, out: np.ndarray) -> None:
        for window in windows:
            clear_around(out, window)
            out[0][window] = self.call(slices.stack_of(window))[:, 0]


class TorchCpu(Peer):
    """Channels last. Compiled, it also has frozen weights and bf16 autocast."""

    def __init__(self, bundle: Bundle, settings: Settings, task: Task, *, compiled: bool) -> None:
        super().__init__(bundle, settings)
        model = load_torch_model(bundle)
        import torch

        torch.set_num_threads(settings.threads)
        model, index = _channels_last(model), torch.tensor(bundle.network.tasks.index(task))
        if compiled:
            torch._inductor.config.freezing = True
            model = torch.compile(model, dynamic=False)

        def call(stack: np.ndarray) -> np.ndarray:
            with torch.no_grad(), torch.autocast("cpu", torch.bfloat16, enabled=compiled):
                padded = _padded(stack, self.batch) if compiled else stack
                return model(torch.from_numpy(padded), index)[: len(stack)].numpy()

        self.call = call


def _channels_last(model: Any) -> Any:
    """`Module.to` fails on the tables of each task's kernels, which have five axes."""
    import torch

    for parameter in model.parameters():
        if parameter.ndim == 4:
            parameter.data = parameter.data.contiguous(memory_format=torch.channels_last)
    return model


def _padded(stack: np.ndarray, batch: int) -> np.ndarray:
    """So that a short last batch needs no second compilation."""
    return stack if len(stack) == batch else np.resize(stack, (batch, *stack.shape[1:]))


class TorchGpu(Peer):
    """Channels last, with cuDNN's autotuner. Like ptrt, it sends each plane once, through pinned memory."""

    def __init__(self, bundle: Bundle, settings: Settings, task: Task, *, compiled: bool = False) -> None:
        super().__init__(bundle, settings)
        model = load_torch_model(bundle)
        import torch

        if not torch.cuda.is_available():
            raise BackendUnavailable("this PyTorch cannot use the GPU")
        torch.set_num_threads(settings.threads)
        torch.backends.cudnn.benchmark = True
        self._torch, self.device = torch, torch.cuda.get_device_name()
        self._dtype = torch.float16 if compiled else torch.float32
        self._amp = settings.precision == FP16 and not compiled
        model = _channels_last(model.to("cuda", self._dtype))
        self._model = torch.compile(model, mode="max-autotune", dynamic=False) if compiled else model
        self._task = torch.tensor(bundle.network.tasks.index(task), device="cuda")

    def stages(self, slices: Slices, window: Window, out: np.ndarray) -> list[Callable[[], None]]:
        """Copy in, compute, copy out."""
        torch, held = self._torch, {}

        def copy_in() -> None:
            planes = torch.from_numpy(slices.planes_of(window))
            planes = torch.empty(planes.shape, pin_memory=True).copy_(planes).to("cuda", non_blocking=True)
            count, height, width = window.shape
            source, plane, *within = planes.stride()
            strides = (slices.slice_step * plane, source, slices.context_step * plane, *within)
            held["stack"] = planes.as_strided((count, len(planes), slices.context, height, width), strides)

        def compute() -> None:
            stack = held["stack"].to(self._dtype).contiguous().flatten(1, 2)
            with torch.no_grad(), torch.autocast("cuda", torch.float16, enabled=self._amp):
                held["image"] = self._model(stack, self._task).float()

        def copy_out() -> None:
            clear_around(out, window)  # while the GPU works
            pinned = torch.empty(window.shape, pin_memory=True).copy_(held["image"][:, 0])
            torch.from_numpy(out[0][window]).copy_(pinned)

        return [copy_in, compute, copy_out]

    def wait(self) -> None:
        self._torch.cuda.synchronize()

    def _compute(self, graph: Graph, slices: Slices, windows: list[Window], draw: Draw | None, out: np.ndarray) -> None:
        for window in windows:
            for stage in self.stages(slices, window, out):
                stage()


class OnnxRuntime(Peer):
    def __init__(self, bundle: Bundle, settings: Settings, model: Path, provider: str = "CPUExecutionProvider") -> None:
        super().__init__(bundle, settings)
        if provider not in onnxruntime().get_available_providers():
            raise BackendUnavailable(f"this ONNX Runtime has no {provider}")
        session = onnxruntime().InferenceSession(str(model), session_options(settings.threads), providers=[provider])
        if session.get_providers()[0] != provider:
            raise BackendUnavailable(f"ONNX Runtime could not start its {provider}")
        self.call = lambda stack: session.run(None, {"stack": stack})[0]


def openvino() -> Any:
    # Importing OpenVINO's converter sends usage statistics. Nothing here needs it, or the sender.
    sys.modules.update(dict.fromkeys(("openvino.tools.ovc", "openvino_telemetry")))  # type: ignore[arg-type]
    return require("openvino", "bench", "the OpenVINO peer")


class OpenVino(Peer):
    """The throughput hint with an asynchronous queue, and a static shape unless the slices are cropped."""

    def __init__(self, bundle: Bundle, settings: Settings, model: Path, size: tuple[int, ...] | None) -> None:
        super().__init__(bundle, settings)
        library = openvino()
        core = library.Core()
        if settings.precision == "bf16" and "BF16" not in core.get_property("CPU", "OPTIMIZATION_CAPABILITIES"):
            raise BackendUnavailable("this processor has no bf16")
        network, self._static = core.read_model(model), size is not None
        if size:
            network.reshape([self.batch, network.input().partial_shape[1].get_length(), *size])
        hints = {"PERFORMANCE_HINT": "THROUGHPUT", "INFERENCE_NUM_THREADS": settings.threads}
        self._queue = library.AsyncInferQueue(core.compile_model(network, "CPU", hints))
        self._queue.set_callback(
            lambda request, place: np.copyto(place, request.get_output_tensor().data[: len(place), 0])
        )

    def _compute(self, graph: Graph, slices: Slices, windows: list[Window], draw: Draw | None, out: np.ndarray) -> None:
        for window in windows:
            stack = slices.stack_of(window)
            clear_around(out, window)
            self._queue.start_async([_padded(stack, self.batch) if self._static else stack], out[0][window])
        self._queue.wait_all()


def image_graph(bundle: Bundle, graph: Graph) -> Any:
    """The ONNX model with its weights inline, and without the deviation, which would be extra work for a peer."""
    onnx = require("onnx", "bench", "the ONNX peers")
    with bundle.on_disk(graph) as path:
        return onnx.utils.Extractor(onnx.load(path)).extract_model(["stack"], [IMAGE])


def write_stock_graphs(bundle: Bundle, task: Task, slices: Slices, folder: Path, *, on_gpu: bool) -> None:
    """For a GPU, fp16.onnx. Else fp32.onnx, and int8.onnx: ONNX Runtime's own min-max quantisation of it."""
    model = image_graph(bundle, Graph(task, FP16 if on_gpu else FP32))
    if on_gpu:
        (folder / "fp16.onnx").write_bytes(model.SerializeToString())
        return
    onnxruntime()
    from onnxruntime import quantization

    from ptrt.calibration.topology import Topology

    (folder / "fp32.onnx").write_bytes(Topology(model).model().SerializeToString())
    singles = [window for window in whole_slices(slices, 1) if slices.mask[window].any()]
    feeds = ({"stack": slices.stack_of(window)} for window in singles[:: max(1, len(singles) // 12)])

    class Reader(quantization.CalibrationDataReader):
        def get_next(self) -> dict[str, np.ndarray] | None:
            return next(feeds, None)

    logging.getLogger().setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as scratch:
        prepared = Path(scratch, "prepared.onnx")
        quantization.quant_pre_process(folder / "fp32.onnx", prepared, skip_symbolic_shape=True)
        quantization.quantize_static(
            prepared,
            folder / "int8.onnx",
            Reader(),
            per_channel=True,
            activation_type=quantization.QuantType.QUInt8,  # the faster choice on x86
            reduce_range=_sums_saturate(),
        )


def _sums_saturate() -> bool:
    """Without VNNI, x86 adds products in 16 bits, which full-range weights overflow."""
    has_vnni = any("vnni" in feature for target in host_targets() for feature in target.features)
    return platform.machine() in ("x86_64", "AMD64") and not has_vnni
