"""The kernel's arithmetic in Triton's interpreter, and its needs once compiled. No GPU runs it here."""

import json
import os
import subprocess
import sys

import pytest

pytest.importorskip("torch")
pytest.importorskip("triton")

SCRIPT = """
import copy, torch
from ptrt.runtime.backends.reference import load_torch_model
from ptrt.runtime.backends.cuda.triton_conv import fuse
from ptrt.runtime.bundle.manifest import Bundle

torch.manual_seed(0)
model, task = load_torch_model(Bundle()), torch.tensor(25)
stack, noise = 0.8 + 0.4 * torch.rand(2, 15, 16, 24), torch.randn(2, 5, 16, 24)
fused = fuse(copy.deepcopy(model), torch.device("cpu"))
found = fused.outputs(stack.half(), task, noise.half(), with_deviation=True)
print(float((torch.cat(found) - torch.cat(model.outputs(stack, task, noise, with_deviation=True))).abs().max()))
"""


def test_the_fused_model_equals_the_plain_one():
    environment = {**os.environ, "TRITON_INTERPRET": "1"}
    done = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True, env=environment)
    assert done.returncode == 0, done.stderr
    assert float(done.stdout) < 0.01


AHEAD_OF_TIME = """
import json, re, subprocess, sys, tempfile, torch, triton
from triton.backends.compiler import GPUTarget
from ptrt.runtime.backends.cuda import triton_conv
from ptrt.runtime.backends.reference import load_torch_model
from ptrt.runtime.bundle.manifest import Bundle

kernel, launches = triton_conv._layer_kernel, set()
class Recorder:
    def __getitem__(self, grid):
        return lambda *given, num_warps, num_stages: launches.add((given[8:], num_warps, num_stages))
triton_conv._layer_kernel = Recorder()
model = triton_conv.fuse(load_torch_model(Bundle()), torch.device("cpu"))
for task, sources in ((0, 1), (12, 2), (25, 3)):
    stack, noise = torch.zeros(1, 5 * sources, 16, 16).half(), torch.zeros(1, 5, 16, 16).half()
    model.outputs(stack, torch.tensor(task), noise, with_deviation=True)

# The largest of each tiling and way of loading. The others differ from one of these only in their loop's length.
kinds = {(c[7:], c[4], c[0] % c[9] == 0, *rest): (c, *rest) for c, *rest in sorted(launches)}
types = dict(zip(kernel.arg_names, ["*fp16", "*fp16", "*fp32", "*fp16", "*fp16", *["i32"] * 3, *["constexpr"] * 10]))
for constants, warps, stages in kinds.values():
    aligned = {(index,): [["tt.divisibility", 16]] for index in range(5)}
    source = triton.compiler.ASTSource(kernel, types, dict(zip(kernel.arg_names[8:], constants)), aligned)
    made = triton.compile(source, GPUTarget("cuda", int(sys.argv[1]), 32), {"num_warps": warps, "num_stages": stages})
    with tempfile.NamedTemporaryFile() as cubin:
        cubin.write(made.asm["cubin"]); cubin.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True)
    registers, stack = (int(re.search(name + r":(\\d+)", usage)[1]) for name in ("REG", "STACK"))
    needs = registers, registers * 32 * warps, stack, made.metadata.shared
    print(json.dumps([constants, *needs, "mma" in made.asm["ptx"]]))
"""


# The most shared memory of a block, from the table of compute capabilities in NVIDIA's CUDA programming guide.
@pytest.mark.parametrize(("arch", "shared_kib"), [(80, 163), (87, 163), (90, 227)])
def test_the_kernels_compile_for_each_card_within_its_limits(arch, shared_kib, tmp_path):
    environment = {**os.environ, "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-c", AHEAD_OF_TIME, str(arch)]
    done = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert done.returncode == 0, done.stderr
    kernels = [json.loads(line) for line in done.stdout.splitlines()]
    assert len(kernels) >= 6
    for constants, of_thread, of_block, spilt, shared, uses_tensor_cores in kernels:
        assert of_thread <= 255 and of_block <= 65536 and shared <= 1024 * shared_kib, constants
        assert (spilt, uses_tensor_cores) == (0, True), constants
