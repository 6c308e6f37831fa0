"""What a caller may choose between. Free of heavy imports, for the command line's sake."""

from ptrt.runtime.errors import InputError

# In the order that `auto` tries them, each with its precisions, the default first.
BACKENDS = {
    "tensorrt": ("fp16", "int8"),
    "torch-cuda": ("fp16",),
    "onnx-cuda": ("fp16", "fp32"),
    "cpu": ("int8", "fp32"),
    "onnx-cpu": ("int8", "fp32"),
    "torch": ("fp32",),
}
PRECISIONS = ("fp32", "fp16", "int8")
MAX_SAMPLES = 256


def check_sampling(samples: int | None, seed: int) -> None:
    if not (samples is None or 2 <= samples <= MAX_SAMPLES) or seed < 0:
        raise InputError(f"samples must be from 2 to {MAX_SAMPLES}, and the seed must not be negative")
