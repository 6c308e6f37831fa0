"""What the sampler draws from subjects with any subset of contrasts."""

from dataclasses import replace

import nibabel as nib
import numpy as np
import pytest
from phantoms import phantom, write_subject

torch = pytest.importorskip("torch")

from ptrt.model.prob_bbdm import ProbBBDM  # noqa: E402
from ptrt.runtime.catalogue.subjects import find_subjects  # noqa: E402
from ptrt.runtime.core.tasks import ALL_TASKS, CONTRASTS, Task  # noqa: E402
from ptrt.training.anatomy import Planes, plant_lesions  # noqa: E402
from ptrt.training.batches import Sampler  # noqa: E402
from ptrt.training.dice import Dice  # noqa: E402
from ptrt.training.objectives import rollout_loss  # noqa: E402
from ptrt.training.optimiser import Optimiser  # noqa: E402
from ptrt.training.pool import Pool  # noqa: E402
from ptrt.training.presets import PRESETS  # noqa: E402
from ptrt.training.regions import WHITE_MATTER  # noqa: E402
from ptrt.training.subjects import DEPTH, split_subjects  # noqa: E402

CPU, TINY = torch.device("cpu"), replace(PRESETS["small"].scaled(0.1), patch=64)


@pytest.fixture(scope="module")
def cohort(tmp_path_factory):
    root = tmp_path_factory.mktemp("subsets")
    write_subject(root, "a", 0, ("t1", "t2", "flair", "seg"))
    write_subject(root, "b", 1, ("t1c", "t2"))
    write_subject(root, "lonely", 3, ("t2",))
    healthy, empty = write_subject(root, "healthy", 2, ("t1",)), phantom("seg")
    nib.save(nib.Nifti1Image(0 * np.asarray(empty.dataobj), empty.affine), healthy / "healthy_seg.nii.gz")
    return root


@pytest.fixture(scope="module")
def pool(cohort):
    return Pool(find_subjects(cohort)[:3], DEPTH, CPU)


def test_a_healthy_t1_trains_and_never_validates_and_a_lone_scan_is_left_out(cohort):
    split = split_subjects(cohort, (0.5, 0), list(ALL_TASKS))
    assert (split.training[-1].name, [subject.name for subject in split.incomplete]) == ("healthy", ["lonely"])
    assert {split.training[0].name, split.validation[0].name} == {"a", "b"}


def test_only_tasks_that_a_subject_can_teach_are_drawn(pool):
    torch.manual_seed(0)
    sampler, seen = Sampler(pool, TINY), set()
    for _ in range(60):
        for draw in sampler.parts(8)[1:]:
            batch = draw().batch
            seen.add(task := sampler.tasks[batch.task])
            assert batch.stack.shape == (2, 5 * len(task.sources), 64, 64)
            assert batch.stack.isfinite().all() and batch.mask.any()
            assert ((batch.stack > 0).unflatten(1, (-1, 5)) == (batch.stack[:, None, :5] > 0)).all()
            if batch.is_ceiling.any():
                seen.add("ceiling")
                assert task == Task(("t1",), "flair")
                assert batch.target[batch.is_ceiling[:, 0, 0, 0]].max() <= 1.3
    teachable = {t for t in ALL_TASKS if "t1c" not in (*t.sources, t.target) or {*t.sources, t.target} == {"t1c", "t2"}}
    assert seen == {*teachable, "ceiling"}


def test_a_planted_lesion_is_dark_in_t1_and_bright_in_t2_and_flair():
    torch.manual_seed(0)
    regions = torch.zeros(16, 5, 48, 48)
    regions[..., :20] = WHITE_MATTER
    planes = Planes(torch.ones(16, 4, 48, 48), torch.arange(len(CONTRASTS)), torch.full((4,), 2))
    lesions = plant_lesions(planes, regions, torch.full((16, 4), 0.25), Dice(16, CPU), share=1)[:, 0]
    t1, t1c, t2, flair = planes.values.permute(1, 0, 2, 3)[:, lesions > 0.5]
    assert len(t1) > 100
    assert max(t1.max(), t1c.max()) < 0.95 < 1.1 < min(t2.min(), flair.min())
    assert torch.allclose(planes.values[..., 36:], torch.ones(()), atol=1e-3)


def test_a_seed_gives_the_same_weights_on_one_thread_and_on_two(pool):
    def trained(threads):
        torch.set_num_threads(threads)
        torch.manual_seed(0)
        optimiser, sampler = Optimiser(model := ProbBBDM(TINY.architecture), TINY), Sampler(pool, TINY)
        optimiser.set_rate(0.1)
        return [
            optimiser.step(*(lambda draw=draw: rollout_loss(model, draw(), TINY) for draw in sampler.parts(12)))
            for _ in range(3)
        ]

    before = torch.get_num_threads()
    try:
        assert torch.allclose(torch.stack(trained(1)), torch.stack(trained(2)), rtol=0.01)
    finally:
        torch.set_num_threads(before)


def test_a_step_on_one_task_moves_its_relatives_and_no_others():
    optimiser = Optimiser(model := ProbBBDM(TINY.architecture), TINY)
    optimiser.set_rate(1)
    rows = {key: model.denoiser.head.task_bias[at] for at, key in enumerate(TINY.architecture.tasks)}
    task = torch.tensor(TINY.architecture.tasks.index("t1-t2"))
    optimiser.step(lambda: model(torch.rand(1, 5, 16, 16), task).sum())
    own, same_target, stranger = (float(rows[key].detach().abs().sum()) for key in ("t1-t2", "flair-t2", "t2-flair"))
    assert (own, stranger) == (pytest.approx(3 * same_target), 0)
