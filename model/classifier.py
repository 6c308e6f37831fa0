"""A small network that names the contrast of a slice."""

from torch import Tensor, nn
from torch.nn import functional


class ContrastClassifier(nn.Module):
    def __init__(self, contrasts: int) -> None:
        """The output after those of the contrasts stands for none of them."""
        super().__init__()
        layers: list[nn.Module] = []
        for inputs, outputs, stride in ((1, 16, 2), (16, 32, 2), (32, 32, 2), (32, 64, 2), (64, 64, 1)):
            convolution = nn.Conv2d(inputs, outputs, 3, stride, padding=1)
            nn.init.kaiming_normal_(convolution.weight)
            layers += [convolution, nn.ReLU()]
        self.layers = nn.Sequential(*layers, nn.Conv2d(64, contrasts + 1, 1))

    def forward(self, slices: Tensor) -> Tensor:
        """Logits, averaged over the tissue so that the size of the slice does not matter."""
        tissue = (slices > 0).to(slices.dtype)
        weights = functional.max_pool2d(tissue, 1, 16)
        logits = self.layers(4 * (slices - tissue))
        return (logits * weights).sum((2, 3)) / (weights.sum((2, 3)) + 1e-3)
