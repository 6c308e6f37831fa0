import pytest
from hypothesis import given
from hypothesis import strategies as st

torch = pytest.importorskip("torch")

from ptrt.model import winograd  # noqa: E402
from ptrt.model.layers import Condition, fold  # noqa: E402
from ptrt.model.task_layers import SourceLayer  # noqa: E402
from ptrt.runtime.core.tasks import Task  # noqa: E402


@given(height=st.integers(1, 13), width=st.integers(1, 13), seed=st.integers(0, 99))
def test_winograd_gives_a_convolution_s_values_and_gradients(height, width, seed):
    torch.manual_seed(seed)
    terms = [torch.randn(shape, requires_grad=True) for shape in ((2, 5, height, width), (3, 5, 3, 3), (3,))]
    fast, plain = winograd.Convolution.apply(*terms), torch.conv2d(*terms, 1, 1)
    pull = torch.randn_like(plain)
    for found, expected in zip(*((y, *torch.autograd.grad(y, terms, pull)) for y in (fast, plain)), strict=True):
        assert torch.allclose(found, expected, atol=1e-3)


def test_a_copy_of_the_first_source_adds_nothing_and_another_scan_does():
    torch.manual_seed(0)
    layer = SourceLayer(20, 8, [Task(("t1",), "t2"), Task(("t1", "flair", "t1c"), "t2")], relu=False)
    torch.nn.init.normal_(layer.slot_weight, std=0.1)
    first, other = torch.rand(2, 1, 5, 8, 8)

    def run(task, *sources):
        return layer(fold(torch.cat(sources, dim=1)), Condition(torch.tensor(task)))

    assert torch.allclose(run(1, first, first, first), run(0, first), atol=1e-4)
    assert (run(1, first, other, first) - run(1, first, first, other)).abs().mean() > 0.1
