"""The limits on sampling."""

from ptrt.runtime.core.errors import InputError

MAX_SAMPLES = 256


def check_sampling(samples: int | None, seed: int, sd: bool = False) -> None:
    if not (samples is None or 1 <= samples <= MAX_SAMPLES) or seed < 0:
        raise InputError(f"samples must be from 1 to {MAX_SAMPLES}, and the seed must not be negative")
    if sd and has_spread(samples):
        raise InputError("--sd and several --samples each write a deviation; choose one")


def has_spread(samples: int | None) -> bool:
    """Whether so many draws come with a deviation."""
    return samples is not None and samples > 1
