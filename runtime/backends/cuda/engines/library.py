"""Finding TensorRT or TensorRT-RTX, and turning what they log into errors."""

from collections import deque
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from ptrt.runtime.backends.cuda.driver import install_for_driver
from ptrt.runtime.core.errors import BackendUnavailable

FULL, RTX = "tensorrt", "tensorrt_rtx"
OLDEST = {FULL: (10, 3), RTX: (1, 7)}


class Library:
    """TensorRT reports a failure by returning None or False, and gives the cause only to its logger."""

    def __init__(self, trt: Any, *, is_rtx: bool) -> None:
        self.trt, self.is_rtx = trt, is_rtx
        self.title = f"{'TensorRT-RTX' if is_rtx else 'TensorRT'} {trt.__version__}"
        errors: deque[str] = deque(maxlen=100)
        serious = (trt.ILogger.Severity.INTERNAL_ERROR, trt.ILogger.Severity.ERROR)

        class Recorder(trt.ILogger):
            def __init__(self) -> None:
                trt.ILogger.__init__(self)

            def log(self, severity: Any, message: str) -> None:
                if severity in serious:
                    errors.append(" ".join(message.split()))

        self.logger, self._errors = Recorder(), errors

    def forget_errors(self) -> None:
        self._errors.clear()

    def start(self, factory: Any) -> Any:
        """A Builder or a Runtime. Their constructors raise TypeError where CUDA does not start."""
        self.forget_errors()
        try:
            started = factory(self.logger)
        except (TypeError, RuntimeError):
            started = None
        return self.check(started, "start")

    def check(self, result: Any, action: str) -> Any:
        """Pass on the result of a call that worked."""
        if result is None or result is False:
            cause = self._errors[0] if self._errors else "it gave no reason"  # later errors follow from the first
            self.forget_errors()
            raise BackendUnavailable(f"{self.title} cannot {action} ({cause}); choose another --backend")
        return result


def load_library(*, rtx_only: bool = False) -> Library:
    """TensorRT where both are installed, because it times its kernels on the GPU that will run them."""
    problems = []
    for module in (RTX,) if rtx_only else (FULL, RTX):
        if find_spec(module):
            try:
                return _load(module)
            except BackendUnavailable as problem:
                problems.append(problem)
    if problems:
        raise problems[0]
    if rtx_only:
        raise BackendUnavailable(
            f"--arch needs TensorRT-RTX, which is not installed; {install_for_driver('tensorrt-rtx')}"
        )
    raise BackendUnavailable(f"TensorRT is not installed; {install_for_driver('tensorrt')}")


@cache  # TensorRT keeps the first logger that it is given for the life of the process
def _load(module: str) -> Library:
    repair = install_for_driver(module.replace("_", "-"))
    try:
        trt = import_module(module)
        version = tuple(int(part) for part in trt.__version__.split(".")[:2])
    except (ImportError, OSError, AttributeError) as error:
        raise BackendUnavailable(f"{module} is installed but does not load ({error}); {repair}") from error
    if version < OLDEST[module]:
        oldest = ".".join(map(str, OLDEST[module]))
        raise BackendUnavailable(f"{module} {trt.__version__} is older than {oldest}; {repair}")
    return Library(trt, is_rtx=module == RTX)
