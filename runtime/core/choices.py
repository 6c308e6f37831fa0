"""The limits on sampling."""

from ptrt.runtime.core.errors import InputError

MAX_SAMPLES = 256


def check_sampling(samples: int | None, seed: int, sd: bool = False) -> None:
    if sd and samples is not None:
        raise InputError("--sd and --samples each write a deviation; choose one")
    if not (samples is None or 2 <= samples <= MAX_SAMPLES) or seed < 0:
        raise InputError(f"samples must be from 2 to {MAX_SAMPLES}, and the seed must not be negative")
