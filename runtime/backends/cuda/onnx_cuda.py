"""ONNX Runtime's CUDA provider, bound to the lane's buffers and replaying a CUDA graph that it captures itself."""

from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stdout
from io import StringIO
from typing import Any

import numpy as np

from ptrt.runtime.backends.base import Settings
from ptrt.runtime.backends.cuda.gpu import Gpu
from ptrt.runtime.backends.cuda.replay import Bucket, Lane, Launch, ReplayBackend
from ptrt.runtime.backends.cuda.starting import starting
from ptrt.runtime.bundle.graphs import FP32
from ptrt.runtime.bundle.manifest import Bundle
from ptrt.runtime.core.errors import BackendUnavailable, PtrtError
from ptrt.runtime.core.onnx_sessions import loadable, onnxruntime, session_options

PROVIDER = "CUDAExecutionProvider"
SWAP = "run `pip uninstall -y onnxruntime onnxruntime-gpu && pip install 'onnxruntime-gpu[cuda,cudnn]' cuda-bindings`"
MAX_SESSIONS = 16  # each holds its own activations


class OnnxCudaBackend(ReplayBackend):
    """One session per bucket. With every shape fixed, the shape arithmetic folds away and no node needs the CPU."""

    name = "onnx-cuda"
    lane_count = 1

    def __init__(self, bundle: Bundle, settings: Settings, gpu: Gpu | None = None) -> None:
        with starting(gpu, settings.gpu) as gpu:
            library = onnxruntime()
            with redirect_stdout(StringIO()):
                library.preload_dlls()  # the CUDA and cuDNN that pip installed, without which no provider is listed
            if PROVIDER not in library.get_available_providers():
                raise BackendUnavailable(f"{self.name}: this ONNX Runtime has no CUDA provider; {SWAP}")
            super().__init__(bundle, settings, gpu)
        # ONNX Runtime keeps its graphs per thread, so every call to it is made from this one.
        self._caller = ThreadPoolExecutor(1, thread_name_prefix="ptrt-onnx")
        self._sessions: OrderedDict[Bucket, tuple[Any, Any]] = OrderedDict()  # the most recently used last

    def _enqueuer(self, lane: Lane, bucket: Bucket) -> Launch:
        return lambda: self._on_caller(self._run, lane, bucket)

    def _launcher(self, lane: Lane, bucket: Bucket) -> Launch:
        """A session's first run captures the graph, and later runs replay it."""
        return self._enqueuer(lane, bucket)

    def _on_caller(self, work: Callable[..., None], *arguments: Any) -> None:
        self._caller.submit(work, *arguments).result()

    def _run(self, lane: Lane, bucket: Bucket) -> None:
        self.gpu.bind_thread()
        try:
            if bucket not in self._sessions:
                if len(self._sessions) >= MAX_SESSIONS:
                    self._sessions.popitem(last=False)
                self._sessions[bucket] = self._open(lane, bucket)
            self._sessions.move_to_end(bucket)
            session, binding = self._sessions[bucket]
            session.run_with_iobinding(binding)
        except PtrtError:
            raise
        except Exception as error:  # ONNX Runtime's errors share no base class
            self._sessions.pop(bucket, None)
            raise self._refusal(bucket, " ".join(str(error).split())) from error

    def _open(self, lane: Lane, bucket: Bucket) -> tuple[Any, Any]:
        options = session_options()
        options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
        for axis in ("batch", "height", "width"):
            options.add_free_dimension_override_by_name(axis, getattr(bucket, axis))
        provider = {
            "device_id": str(self.settings.gpu),
            "enable_cuda_graph": "1",
            "user_compute_stream": str(lane.stream),
            # TF32 would fail FP32's probe. But without it, FP16 convolutions lose their tensor cores too.
            "use_tf32": "0" if self.precision == FP32 else "1",
            "cudnn_conv_algo_search": "HEURISTIC",  # the exhaustive search would run again for every bucket
            "cudnn_conv_use_max_workspace": "0",
            "arena_extend_strategy": "kSameAsRequested",
        }
        with loadable(*self.bundle.content(bucket.graph), options) as model:
            session = onnxruntime().InferenceSession(
                model, options, providers=[(PROVIDER, provider)], enable_fallback=0
            )
        if PROVIDER not in session.get_providers():
            raise self._refusal(bucket, "its CUDA provider did not load")
        binding = session.io_binding()
        for name, (address, shape) in lane.tensors(bucket).items():
            bind = binding.bind_output if name in self.network.outputs else binding.bind_input
            bind(name, "cuda", self.settings.gpu, np.float32, shape, address)
        return session, binding

    def _refusal(self, bucket: Bucket, cause: str) -> BackendUnavailable:
        return BackendUnavailable(
            f"{self.name} cannot run {bucket.graph.name} on the GPU ({cause}); if CUDA or cuDNN is missing, {SWAP}"
        )

    def _release(self) -> None:
        if self._sessions:
            self._on_caller(self._sessions.clear)
        self._caller.shutdown()
