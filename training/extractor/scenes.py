"""Random scans: a head, a clean brain, a badly stripped one or no brain, in any contrast."""

import random
from typing import NamedTuple

import torch
from nibabel.eulerangles import euler2mat
from torch import Tensor
from torch.nn import functional

from ptrt.runtime.imaging.extractor.inputs import OUTLINE_MM
from ptrt.training.extractor.anatomies import Anatomy, Collection

LEVELS = torch.linspace(0, 4, 257)


class Scene(NamedTuple):
    image: Tensor
    """0 in the background, and about 1 at the brain's median."""
    foreground: Tensor
    depth: Tensor
    """Millimetres inside the brain's surface."""
    known: Tensor
    """Where the scan that it was made from has voxels."""
    oriented: bool


def chance(probability: float) -> bool:
    return random.random() < probability


def inside(depth: Tensor, mm: float) -> Tensor:
    """The share of a cell of this size that lies at a positive depth."""
    return (depth / mm + 0.5).clamp_(0, 1)


class Painter:
    """Draws cubes of `side` cells of `mm` each: around the whole brain, or at a place on its surface."""

    def __init__(self, collection: Collection, side: int, mm: float, whole: bool) -> None:
        self.collection, self.side, self.mm, self.whole = collection, side, mm, whole
        steps = (torch.arange(side) - (side - 1) / 2) * mm / OUTLINE_MM
        self._cells = torch.stack(torch.meshgrid(steps, steps, steps, indexing="ij"), -1)
        # Cutting a random cube from a larger field is many times cheaper than making a new one.
        self._fields = {size: self._field(size) for size in (mm, 8, 20, 60)}

    def _field(self, size_mm: float) -> Tensor:
        knots = torch.randn(1, 1, *[round(3 * self.side * self.mm / size_mm) + 1] * 3)
        field = functional.interpolate(knots, [3 * self.side] * 3, mode="trilinear")[0, 0]
        return field / field.std()

    def field(self, size_mm: float) -> Tensor:
        """Noise of unit deviation, with features of about this size."""
        starts = [random.randrange(2 * self.side) for _ in range(3)]
        return self._fields[size_mm][tuple(slice(start, start + self.side) for start in starts)]

    def scene(self, kind: str) -> Scene:
        """`kind` is head, clean, rim, noisy or none."""
        real = chance({"head": 0.85, "rim": 0.45, "none": 1}.get(kind, 0.25))
        heads = self.collection.heads
        others = self.collection.shapes if chance(0.3 if kind == "clean" else 0.12) else self.collection.brains
        anatomy = random.choice(random.choices(heads, [len(some) ** 0.4 for some in heads])[0] if real else others)
        image, depth, known = self._place(anatomy, random.uniform(0.3, 0.55) if kind == "none" else 1)
        if real:
            image = self._with_tumour(image, depth) if chance(0.35) else image
        image = self._recoloured(image, depth, anatomy, wild=chance(0.25 if real else 0.06))
        foreground = torch.ones_like(image)
        if kind == "none":
            image, depth, known = self._clutter(image * known), torch.full_like(depth, -50), foreground
        elif kind in ("clean", "noisy"):
            foreground = inside(depth, self.mm / 2)
            image = image * foreground
        elif real and kind == "rim":
            reach = random.uniform(3, 14) * (1 + random.uniform(0, 0.7) * self.field(60))
            foreground = inside(depth + reach.clamp(min=0), self.mm / 2)
        elif not real:
            image, foreground = self._wrapped(image, depth, kind == "head", anatomy)
        image = image * foreground * (random.uniform(0, 0.15) * self.field(60)).exp()
        noise = random.uniform(0.01, 0.12) if kind == "noisy" else 0.08 * random.random() ** 2
        image = torch.hypot(image + noise * self.field(self.mm), noise * self.field(self.mm))
        if kind == "noisy":
            foreground = (foreground + (image > random.uniform(-0.5, 2.5) * noise)).clamp(max=1)
        elif kind in ("head", "none"):  # as find_foreground would, drop the faintest voxels
            foreground = torch.ones_like(image) if chance(0.3) else (image > random.uniform(0.01, 0.08)).float()
            foreground = torch.maximum(foreground, (depth > 3).float()) if chance(0.7) else foreground
        return Scene(image * (foreground > 0), foreground, depth, known, anatomy.oriented and kind != "none")

    def _place(self, anatomy: Anatomy, scale: float) -> tuple[Tensor, Tensor, Tensor]:
        scale *= random.uniform(0.85, 1.15)
        nod = random.uniform(-0.75, 0.75) if chance(0.25) else random.gauss(0, 0.24)
        turn = torch.tensor(euler2mat(nod, random.gauss(0, 0.12), random.gauss(0, 0.12))).float()
        stretch = (0.05 * torch.randn(3)).exp() * torch.tensor([1, 1, random.choice((1, -1))]) / scale
        centre = anatomy.centre if self.whole else random.choice(anatomy.surface)
        size = torch.tensor(anatomy.volume.shape[2:])
        shift = torch.randn(3) * (random.choice((4, 4, 6, 18)) if self.whole else 4)
        grid = self._cells @ (turn * stretch * 2 / size).flip(1) + ((2 * (centre + shift) + 1) / size - 1).flip(0)
        image, depth = functional.grid_sample(anatomy.volume, grid[None], padding_mode="border", align_corners=False)[0]
        x, y, z = grid.abs_().unbind(-1)
        return image, depth * scale, (torch.maximum(torch.maximum(x, y), z) < 1).float()

    def _with_tumour(self, image: Tensor, depth: Tensor) -> Tensor:
        tumour = random.choice(self.collection.tumours)
        tumour = functional.interpolate(tumour, scale_factor=random.uniform(0.8, 1.2) * OUTLINE_MM / self.mm)[0]
        target, source = [], []
        for length in tumour.shape[1:]:
            start = (self.side - length) // 2 + random.randint(-self.side // 4, self.side // 4)
            target.append(slice(max(start, 0), min(start + length, self.side)))
            source.append(slice(target[-1].start - start, target[-1].stop - start))
        box = tuple(target)
        brightness, opacity = (channel[tuple(source)] for channel in tumour)
        image[box] = image[box].lerp(brightness, opacity * inside(depth[box] - 1, self.mm))
        return image

    def _recoloured(self, image: Tensor, depth: Tensor, anatomy: Anatomy, wild: bool) -> Tensor:
        """One curve for the brain and the fluid around it, and one for the rest, which keeps air and bone dark."""

        def through(curve: Tensor, values: Tensor) -> Tensor:
            return curve.take((values * 64).clamp_(0, 256).long())

        within = LEVELS ** random.uniform(0.6, 1.5)
        if wild:
            knots = 0.1 + torch.rand(1, 1, 9)
            curve = functional.interpolate(knots, 257, mode="linear", align_corners=True)[0, 0]
            within = curve if chance(0.3) else 0.3 * curve + random.uniform(1, 3) * (1.25 - LEVELS).clamp(min=0) + 0.4
        within = within / through(within, anatomy.values).median()
        without = LEVELS ** random.uniform(0.6, 1.4) * random.lognormvariate(0, 0.35)
        fluid = inside(depth + random.uniform(0, 2) + 0.7 * self.field(20), 2)
        by_depth = functional.interpolate(0.3 * torch.randn(1, 1, 9), 257, mode="linear")[0, 0].exp()
        outer = through(without, image) * through(by_depth, depth / -8)  # marrow, muscle and fat vary on their own
        return outer.lerp_(through(within, image), fluid)

    def _wrapped(self, image: Tensor, depth: Tensor, is_head: bool, anatomy: Anatomy) -> tuple[Tensor, Tensor]:
        """Draw fluid, bone, marrow, bone and scalp around a stripped brain, or a rim of one or two tissues."""
        uniform = random.uniform
        if is_head:
            layers = [(uniform(0, 2), uniform(0, 2.5)), (uniform(1.5, 4), 0.08), (uniform(0, 4), uniform(0.1, 1.5))]
            layers += [(uniform(1, 3), 0.08), (uniform(3, 10), uniform(0.6, 2.8))]
        else:
            # Where fluid is bright, a bright layer with no bone under it is usually fluid too.
            has_bone = chance(0.85 if anatomy.values.quantile(0.95) > 1.6 else 0.3)
            layers = [(uniform(1, 4), uniform(0.05, 0.3))] * has_bone + [(uniform(2.5, 7), uniform(1.4, 3))]
        thickness = (1 + uniform(0, 0.4) * self.field(60)).clamp(min=0)
        texture = (uniform(0, 0.2) * self.field(self.mm) + uniform(0, 0.25) * self.field(20)).exp()
        covered, reach = inside(depth, self.mm), 0.0
        brain, shell = image * covered, torch.zeros_like(image)
        for width, brightness in layers:
            reach += width
            wider = inside(depth + reach * thickness, self.mm)
            shell.add_(wider - covered, alpha=brightness)
            covered = wider
        return (brain + shell * texture) / covered.clamp(min=1e-3), covered

    def _clutter(self, small_head: Tensor) -> Tensor:
        """A body of random organs, at times around a head far too small to be an adult's."""
        organs = self.field(random.choice((20, 60, 60))) + 0.5 * random.random() ** 2 * self.field(
            random.choice((8, 20))
        )
        body = (2 * torch.rand(16) ** 1.5).take((organs * random.uniform(0.4, 1.8) + 8).clamp(0, 15).long())
        body = body * (random.uniform(0, 0.25) * self.field(random.choice((8, 20)))).exp()
        if chance(0.6):  # a trunk, or a limb
            body = body * inside(random.uniform(45, 110) - (self._cells * torch.rand(3) * 2.5).norm(dim=-1), 2)
        return torch.where(small_head > 0.1, small_head, body) if chance(0.6) else body
