"""The limits on sampling."""

from numbers import Integral

from ptrt.runtime.core.errors import InputError

MAX_SAMPLES = 256


def checked_sampling(samples: int | None, seed: int, sd: bool = False) -> tuple[int | None, int]:
    """The samples and the seed as Python's own integers, which NumPy's are not."""
    if not (isinstance(samples, Integral | None) and isinstance(seed, Integral)):
        raise InputError("samples and the seed must be whole numbers")
    if not (samples is None or 1 <= samples <= MAX_SAMPLES) or seed < 0:
        raise InputError(f"samples must be from 1 to {MAX_SAMPLES}, and the seed must not be negative")
    if sd and has_spread(samples):
        raise InputError("--sd and several --samples each write a deviation; choose one")
    return None if samples is None else int(samples), int(seed)


def has_spread(samples: int | None) -> bool:
    """Whether so many draws come with a deviation."""
    return samples is not None and samples > 1
