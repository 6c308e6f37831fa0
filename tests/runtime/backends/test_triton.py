"""The kernel's arithmetic, in Triton's interpreter. This says nothing of how it behaves on a GPU."""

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
stack, noise = 0.8 + 0.4 * torch.rand(2, 15, 16, 24), torch.randn(2, 4, 16, 24)
fused = fuse(copy.deepcopy(model), torch.device("cpu"))
found = fused.outputs(stack.half(), task, noise.half(), with_deviation=True)
print(float((torch.cat(found) - torch.cat(model.outputs(stack, task, noise, with_deviation=True))).abs().max()))
"""


def test_the_fused_model_equals_the_plain_one():
    environment = {**os.environ, "TRITON_INTERPRET": "1"}
    done = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True, env=environment)
    assert done.returncode == 0, done.stderr
    assert float(done.stdout) < 0.01
