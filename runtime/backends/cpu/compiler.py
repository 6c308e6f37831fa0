"""Turning the kernels into machine code for this processor, which the engine cache keeps."""

import ctypes
import hashlib
import platform
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ptrt.runtime.backends.cpu.layout import AVX2, AVX512, AVX_VNNI, Target
from ptrt.runtime.core.cache import EngineCache
from ptrt.runtime.core.errors import BackendUnavailable, OutputError

Run = Callable[[int, int, int, int, int, int], None]

OLDEST_LLVM = 20

_loading = threading.Lock()
# Read now, so that an upgrade under a running process cannot pair it with the new release's kernels.
_SOURCES = [path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))]


@cache
def host_targets() -> tuple[Target, ...]:
    """The fast ones that this processor has, best first. Where pip brings no llvmlite, there are none."""
    if find_spec("llvmlite") is None or platform.machine() not in ("x86_64", "AMD64"):
        return ()
    features = _llvm().get_host_cpu_features()
    return tuple(target for target in (AVX512, AVX_VNNI, AVX2) if all(map(features.get, target.features)))


def _llvm() -> Any:
    try:
        from llvmlite import binding

        if binding.llvm_version_info[0] < OLDEST_LLVM:
            raise ImportError("it is too old")
        binding.check_jit_execution()
    except (ImportError, OSError) as error:
        raise BackendUnavailable(
            f"cpu cannot use llvmlite ({' '.join(str(error).split())}); run `pip install -U llvmlite`, "
            "or use --backend onnx-cpu"
        ) from error
    return binding


def compiled(target: Target) -> Run:
    """The kernels' entry, which releases the GIL."""
    with _loading:
        return _load(target)[0]


def target_machine(target: Target) -> Any:
    binding = _llvm()
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    tuning = ("fast-dpwssd",) if target.byte_dot else ()  # or LLVM splits half of those into two instructions
    features = ",".join(f"+{feature}" for feature in (*target.features, *tuning))
    return binding.Target.from_default_triple().create_target_machine(features=features, jit=True)


@cache
def _load(target: Target) -> tuple[Run, Any]:
    binding, machine = _llvm(), target_machine(target)
    stored, name = EngineCache(None, lambda message: None), _cached_name(target, machine.triple)
    if (code := stored.read(name)) is None:
        from ptrt.runtime.backends.cpu.kernels import build

        module = binding.parse_assembly(str(build(target)))
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        code = machine.emit_object(module)
        with suppress(OutputError):  # the cache only saves time
            stored.write(name, code)

    engine = binding.create_mcjit_compiler(binding.parse_assembly(""), machine)
    engine.add_object_file(binding.ObjectFileRef.from_data(code))
    engine.finalize_object()
    entry = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 6)(engine.get_function_address("run"))
    return entry, (engine, code)  # these own the memory that the entry runs from


def _cached_name(target: Target, triple: str) -> str:
    """It covers this package's own source, so that no other release's kernels can be taken for these."""
    from llvmlite import __version__ as version

    settings = target._replace(forms=()), [form.stride for form in target.forms]  # a function's repr is its address
    return f"cpu.{hashlib.sha256(repr((_SOURCES, version, settings, triple)).encode()).hexdigest()[:20]}.kernels"
