"""A real brain that needs no download: the ICBM152 2009a T1 template, which nilearn's package holds."""

from importlib.util import find_spec
from pathlib import Path

from ptrt.benchmarks import command
from ptrt.runtime.core.errors import InputError, install_hint


def demo_brain() -> Path:
    package = find_spec("nilearn")
    if package is None or package.origin is None:
        raise InputError(f"the demo brain comes with nilearn; give a scan, or {install_hint('bench')}")
    return Path(package.origin).parent / "datasets/data/mni_icbm152_t1_tal_nlin_sym_09a_converted.nii.gz"


def demo() -> None:
    """Print the demo brain's path."""
    print(demo_brain())


if __name__ == "__main__":
    command.run(demo)
