"""`ptrt doctor`."""

import platform

from ptrt.cli.options import Engines, Model
from ptrt.runtime.core.errors import PtrtError
from ptrt.runtime.core.threads import granted_threads


def doctor(model: Model = None, engines: Engines = None) -> None:
    """Describe this machine, try each back end on the bundle's probe, and say how to repair what fails."""
    from ptrt.runtime.bundle.manifest import Bundle
    from ptrt.runtime.checks.diagnosis import backend_states, installation_problems
    from ptrt.runtime.checks.machine import find_driver, find_libraries, find_processor
    from ptrt.runtime.core.cache import default_folder

    processor, driver, libraries = find_processor(), find_driver(), find_libraries()
    _row("System", f"{platform.system()} {platform.machine()}, Python {platform.python_version()}")
    _row("CPU", f"{processor.name}, {granted_threads()} threads")
    _row("CPU features", "unknown" if processor.features is None else " ".join(processor.features) or "none of note")
    if driver is None:
        _row("Driver", "no NVIDIA driver")
    else:
        _row("Driver", f"{driver.release or 'NVIDIA'}, for CUDA up to {driver.cuda[0]}.{driver.cuda[1]}")
    for gpu in (driver and driver.gpus) or ("none",):
        _row("GPU", gpu)
    _row("Libraries", ", ".join(f"{name} {version}" for name, version in libraries.items()))
    _row("Engine cache", str(engines or default_folder() or "a temporary folder"))
    for problem in installation_problems(libraries, driver):
        _row("Problem", problem)
    bundle = Bundle(model)
    _row("Model", f"{bundle.folder}, hash {bundle.hash[:12]}")

    print("\nBack ends, in the order that --backend auto tries them:")
    working = False
    for state in backend_states(bundle, engines, libraries):
        _row(f"{state.name} {state.precision}", f"{'ok' if state.works else 'unavailable'}: {state.detail}")
        working |= state.works
    if not working:
        raise PtrtError("no back end works here; repair one as shown above")


def _row(label: str, text: str) -> None:
    print(f"{label:17}{text}", flush=True)
