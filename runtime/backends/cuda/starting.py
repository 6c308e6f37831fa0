"""What a GPU back end's constructor owes its caller when it fails: a refusal, and nothing left allocated."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from ptrt.runtime.backends.cuda.gpu import CudaError, Gpu
from ptrt.runtime.core.errors import BackendUnavailable


@contextmanager
def starting(gpu: Gpu | None, index: int) -> Iterator[Gpu]:
    """Yield the GPU, opening it if need be, and close it again if the block fails."""
    try:
        gpu = gpu or Gpu(index)
        yield gpu
    except BaseException as error:
        if gpu is not None:
            with suppress(CudaError):
                gpu.close()
        if isinstance(error, CudaError):
            raise BackendUnavailable(f"no usable GPU: {error}") from error
        raise
