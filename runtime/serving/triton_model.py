"""The class that Triton's Python back end loads, once in each instance's process."""

import json
import sys
from pathlib import Path
from typing import Any

import numpy as np
import triton_python_backend_utils as triton

from ptrt.runtime.core.errors import InputError
from ptrt.runtime.serving.recovery import Recovery
from ptrt.runtime.serving.repository import SETTINGS
from ptrt.runtime.serving.requests import answer, for_a_client
from ptrt.runtime.synthesizer import Synthesizer


def _report_unraisable(event: Any) -> None:
    """Triton marks the capsules that it has taken with a name of its own, which NumPy would log at every request."""
    if "PyCapsule_GetPointer called with incorrect name" not in str(event.exc_value):
        sys.__unraisablehook__(event)


def _failure(code: Any, cause: str) -> Any:
    return triton.InferenceResponse(error=triton.TritonError(cause, code))


class TritonPythonModel:
    def initialize(self, arguments: dict[str, str]) -> None:
        sys.unraisablehook = _report_unraisable
        folder = Path(arguments["model_repository"], arguments["model_version"])
        settings, on_gpu = json.loads((folder / SETTINGS).read_bytes()), arguments["model_instance_kind"] == "GPU"
        model, profile = (settings[name] and folder / settings[name] for name in ("model", "profile"))
        self._synthesizer = Synthesizer(
            model,
            profile=profile,
            backend="cpu" if settings["backend"] == "auto" and not on_gpu else settings["backend"],
            precision=settings["precision"],
            threads=settings["threads"],
            engines=settings["engines"],
            notify=triton.Logger.log_info,
            gpu=int(arguments["model_instance_device_id"]) * on_gpu,
        )
        self._synthesizer.warm()
        self._recovery = Recovery(folder / "model.py")

    def execute(self, requests: list[Any]) -> list[Any]:
        with self._recovery.at_work:
            return [self._respond(request) for request in requests]

    def _respond(self, request: Any) -> Any:
        # Under NumPy 2, the as_numpy() and Tensor() of some releases repeat the first byte. DLPack is right in all.
        try:
            scans = {one.name(): np.from_dlpack(one) if all(one.shape()) else b"" for one in request.inputs()}
            outputs = answer(self._synthesizer, scans, json.loads(request.parameters()))
        except InputError as error:
            return _failure(triton.TritonError.INVALID_ARG, for_a_client(error))
        except Exception as error:  # whatever one request sets off must not cost the others
            triton.Logger.log_error(f"ptrt: {type(error).__name__}: {error}")  # it may name the server's files
            return _failure(triton.TritonError.INTERNAL, f"{type(error).__name__}; see the server's log, or try again")
        arrays = {name: np.frombuffer(bytearray(content), np.uint8) for name, content in outputs.items()}
        return triton.InferenceResponse([triton.Tensor.from_dlpack(name, array) for name, array in arrays.items()])

    def finalize(self) -> None:
        self._recovery.close()
        self._synthesizer.close()
