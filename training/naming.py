"""Teaching the classifier to name a slice's contrast, and to know when it is none of them."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from ptrt.runtime.core.errors import InputError
from ptrt.runtime.core.tasks import CONTRASTS, ENHANCED, UNENHANCED
from ptrt.runtime.formats.names import scan_suffix
from ptrt.runtime.formats.volumes import read_scan
from ptrt.runtime.imaging.exam import Exam
from ptrt.runtime.imaging.intensity import standardise
from ptrt.runtime.imaging.slices import widest_slices
from ptrt.training import scanners
from ptrt.training.anatomy import Planes, box_mean, loosen_mask
from ptrt.training.batches import Sampler, moments, sample_patch
from ptrt.training.dice import Dice
from ptrt.training.other_sequences import OTHER_SEQUENCES, Slice, echo_planar
from ptrt.training.subjects import ANY_NETWORK, CANVAS, TISSUE_FLOOR, canvas_planes

REAL_SLICES, DRAWN_SLICES = 16, 2
LABEL_ODDS = {"flair": 2.5, "t2": 1.5}  # other sequences resemble these most
# Fluid, grey matter and white matter, as a simulator or an atlas draws them.
DRAWN_TISSUES = {"t1": (0.3, 0.7, 1.0), "t1c": (0.3, 0.75, 1.0), "t2": (2.2, 1.05, 0.75), "flair": (0.25, 1.05, 0.82)}
OTHER_WEIGHT = 0.3  # some simulated images are much like a poor real scan, which must not be refused for that
SLICES_OF_EACH_OTHER = 24
MOST_OTHER_SCANS = 200


def load_other_scans(folder: Path, say: Callable[[str], None]) -> Tensor:
    """[N, 1, *CANVAS], from the scans of other sequences in a folder, which need not exist."""
    planes = [np.zeros((0, *CANVAS), np.float32)]
    for path in sorted(filter(scan_suffix, folder.rglob("*")))[:MOST_OTHER_SCANS]:
        with suppress(InputError):  # what is no brain never reaches the classifier
            brain = (exam := Exam(read_scan(path), ANY_NETWORK)).brain
            volume = canvas_planes(exam.grid, brain.values() / brain.levels.median, brain.mask)
            planes.append(volume[widest_slices(volume > 0, SLICES_OF_EACH_OTHER)])
    if len(planes) > 1:
        say(f"the classifier also learns from {len(planes) - 1} scans of other sequences in {folder}")
    return torch.from_numpy(np.concatenate(planes))[:, None]


class NamingLessons:
    def __init__(self, sampler: Sampler, others: Tensor) -> None:
        self._sampler, self._pool, self._others = sampler, sampler.pool, others.to(sampler.device)
        labels = sampler.recipe.architecture.labels
        self._none = len(labels)
        self._channels = torch.tensor([CONTRASTS.index(label) for label in labels], device=sampler.device)
        self._label_odds = torch.tensor([LABEL_ODDS.get(label, 1.0) for label in labels], device=sampler.device)
        self._tissues = torch.tensor([DRAWN_TISSUES[label] for label in labels], device=sampler.device)
        self._plain = torch.tensor([CONTRASTS.index(name) for name in UNENHANCED], device=sampler.device)

    def loss(self, classifier: nn.Module) -> Callable[[], Tensor]:
        """One step's loss, as a call that may run on another thread."""
        device = self._sampler.device
        return partial(self._loss, classifier, Dice(REAL_SLICES, device), Dice(DRAWN_SLICES, device), Dice(1, device))

    def _loss(self, classifier: nn.Module, many: Dice, few: Dice, one: Dice) -> Tensor:
        with torch.autocast(many.device.type, enabled=False):
            real, labels = self._real(many)
            drawn, drawn_labels = self._drawn(few)
            others = torch.cat([*self._simulated(one), *self._stored(one)])
            slices = torch.cat(
                [
                    _standardised(real, many),
                    _standardised(drawn, few),
                    *(_standardised(other[None], one) for other in others),
                ]
            )
        wanted = torch.cat([labels, drawn_labels, labels.new_full((len(others),), self._none)])
        errors = functional.cross_entropy(classifier(slices).float(), wanted, reduction="none", label_smoothing=0.02)
        return (errors * torch.where(wanted == self._none, OTHER_WEIGHT, 1.0)).mean()

    def _patches(self, subject_odds: Tensor, dice: Dice) -> tuple[Tensor, Tensor]:
        """Every plane of slices that are wide, as those are which the runtime shows the classifier."""
        odds = self._pool.odds**3 * (subject_odds[..., None] + 1e-9)
        chosen = dice.choose(odds.flatten(-2))[:, 0]
        slot, depth = chosen // odds.shape[-1], chosen % odds.shape[-1]
        return self._pool.planes[slot, depth].float(), self._sampler.grid(self._pool.bounds[slot, depth], dice)

    def _real(self, dice: Dice) -> tuple[Tensor, Tensor]:
        present = self._pool.present[:, self._channels].T.float()
        labels = dice.choose(present.amax(1) * self._label_odds)[:, 0]
        planes, grid = self._patches(present[labels], dice)
        channel = self._channels[labels].view(-1, 1, 1, 1)
        image = planes.gather(1, channel.expand(-1, 1, *CANVAS))
        image = scanners.darken_fluid(image, planes[:, -1:], channel <= CONTRASTS.index(ENHANCED), dice)
        every = sample_patch(image, grid).repeat(1, len(CONTRASTS), 1, 1)
        loosen_mask(
            Planes(every, torch.arange(len(CONTRASTS), device=dice.device), 0 * self._plain[:1].expand(4)), 1, dice
        )
        image = every.gather(1, channel.expand(-1, 1, *every.shape[2:]))
        coarse = echo_planar(torch.where(image > 0, image, 0.7), 0.02, dice).clamp(min=TISSUE_FLOOR) * (image > 0)
        image = image.lerp(coarse, dice.chance(0.3))  # or coarse voxels alone would mean another sequence
        return scanners.smooth_like_a_template(scanners.degrade(image, dice, 0.7), dice), labels

    def _drawn(self, dice: Dice) -> tuple[Tensor, Tensor]:
        """Simulated scans and templates have even tissues, as a map of one tissue has, but are of a contrast."""
        labels = dice.choose(torch.ones_like(self._label_odds))[:, 0]
        planes, grid = self._patches(self._pool.present[:, self._plain[0]].float(), dice)
        t1 = sample_patch(planes[:, self._plain[:1]], grid)
        folds = box_mean(t1, 3).lerp(box_mean(t1, 9), dice.uniform())
        fluid, grey, white = (self._tissues[labels] * (0.06 * dice.normal(3)).exp())[..., None, None].split(1, dim=1)
        image = torch.where(folds > dice.uniform(low=0.85, high=1.03), white, torch.where(folds > 0.65, grey, fluid))
        image = box_mean(image, 3).lerp(box_mean(image, 5), dice.uniform() ** 2)
        return (image + 0.03 * dice.uniform() * dice.normal(*t1.shape[1:])).clamp(min=TISSUE_FLOOR) * (t1 > 0), labels

    def _simulated(self, dice: Dice) -> list[Tensor]:
        made = []
        for simulate in OTHER_SEQUENCES:
            planes, grid = self._patches(self._pool.present[:, self._plain].all(1).float(), dice)
            real = sample_patch(planes[:, self._plain], grid)
            image = simulate(Slice(*torch.where(real > 0, real, 1).split(1, dim=1)), dice)
            tissue = (real > 0).any(1, keepdim=True) & (image != 0)
            made.append(scanners.degrade(image.clamp(min=TISSUE_FLOOR) * tissue, dice, 0.3))
        return made

    def _stored(self, dice: Dice) -> list[Tensor]:
        if not len(self._others):
            return []
        image = self._others[dice.choose(self._others.new_ones(len(self._others)))[0]]
        middle = self._sampler.canvas[None, :, None].expand(1, 2, 2) / 2
        return [scanners.degrade(sample_patch(image, self._sampler.grid(middle, dice, slack=25)), dice, 0.7)]


def _standardised(images: Tensor, dice: Dice) -> Tensor:
    """By the patch's own levels, which stray from the scan's, as one slice's do."""
    mean, variance = (moment[..., None, None] for moment in moments(images.clamp(max=4)))
    deviation = variance.clamp(min=1e-6).sqrt() * (0.1 + 0.2 * dice.normal()).exp()
    return standardise(images.clone(), mean + 0.2 * deviation * dice.normal(), deviation) * (images > 0)
