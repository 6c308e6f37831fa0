"""`ptrt train`: from a folder of subjects to a run folder."""

import json
from collections.abc import Callable
from contextlib import closing
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from ptrt.model import checkpoint
from ptrt.model.prob_bbdm import ProbBBDM
from ptrt.model.ranges import PeakRecorder
from ptrt.runtime.core.errors import BackendUnavailable, BundleError, InputError, OutputError
from ptrt.runtime.core.files import check_output, write_bytes, write_json
from ptrt.runtime.core.tasks import CONTRASTS, Task
from ptrt.runtime.imaging.pictures import picture_grid
from ptrt.training.batches import Sampler
from ptrt.training.budget import Budget, spend
from ptrt.training.memory import keep_freed_memory
from ptrt.training.naming import NamingLessons, load_other_scans
from ptrt.training.objectives import OBJECTIVES
from ptrt.training.optimiser import Optimiser
from ptrt.training.pool import Pool
from ptrt.training.presets import Recipe
from ptrt.training.subjects import DEPTH, Split, can_teach, split_subjects
from ptrt.training.validation import MAX_SUBJECTS, Validation, validate, validation_batches
from ptrt.training.warm_start import warm_start

RESUME_STATE = "resume.safetensors"
SECONDS_BETWEEN_SAVES = {"cuda": 60, "cpu": 600}
SLICES_PER_SUBJECT = 420
PEAK_SLICES = 24
CPU_STEPS_PER_LESSON = 4  # of the classifier


def choose_device(name: str) -> torch.device:
    if name not in ("auto", "cpu", "cuda"):
        raise InputError(f"{name} is no device; choose auto, cpu or cuda")
    if name == "cuda" and not torch.cuda.is_available():
        raise BackendUnavailable("PyTorch finds no usable GPU; run `ptrt doctor`, or pass --device cpu")
    return torch.device(("cuda" if torch.cuda.is_available() else "cpu") if name == "auto" else name)


def train(
    data: Path,
    run: Path,
    recipe: Recipe | None,
    *,
    start_from: Path | None = None,
    minutes: float | None = None,
    steps: int | None = None,
    device: str = "auto",
    seed: int = 0,
    say: Callable[[str], None] = tqdm.write,
) -> None:
    """Start a run, or with no recipe resume the one in `run`. `minutes` and `steps` count from now."""
    hardware = choose_device(device)
    keep_freed_memory()
    saved, facts = _read_state(run) if recipe is None else ({}, {})
    if recipe is None:
        recipe, seed = Recipe.from_dict(facts["recipe"]), facts["seed"]
    elif run.is_dir() and any(run.iterdir()):
        raise OutputError(f"{run}: is not empty; pass --resume to continue its run, or choose another folder")
    check_output(run / checkpoint.CHECKPOINT, overwrite=True)

    tasks = [Task.from_key(key) for key in recipe.architecture.tasks]
    split = split_subjects(data, recipe.split, tasks, facts.get("split"))
    taught = [task for task in tasks if any(can_teach(subject, task) for subject in split.training)]
    if untaught := [task for task in tasks if task not in taught]:
        if facts:
            raise InputError(
                f"{data}: has no subject for {untaught[0]}, which this run learns; resume on the same data"
            )
        say(f"learning the {len(taught)} tasks that these subjects have the contrasts for")
    if not facts:
        labels = tuple(name for name in CONTRASTS if any(name in subject.scans for subject in split.training))
        recipe = recipe.with_architecture(tasks=tuple(task.key for task in taught), labels=labels)

    torch.manual_seed(seed)
    model = ProbBBDM(recipe.architecture)
    origin = warm_start(model, start_from, say) if start_from else facts.get("started_from")

    names = {part: [subject.name for subject in subjects] for part, subjects in vars(split).items()}
    if leaked := set(facts.get("split", names)["training"]) & set(names["validation"] + names["test"]):
        raise InputError(f"{data}: {min(leaked)} was trained on but would now be held out; resume on the same data")
    say(f"{len(split.training)} subjects to train on, {len(split.validation)} to validate on, on {hardware}")
    if recipe.objective == "rollout" and model.drawer is None:
        say("this run is from before 0.4.0, and its --samples learn no more; --fine-tune it to give it today's draws")
    if split.incomplete:
        say(f"left out for lack of a contrast: {', '.join(names['incomplete'])}")

    batch = recipe.batch_on(hardware)
    slices = 1 if recipe.middle_slices_only else min(SLICES_PER_SUBJECT, 70 * len(taught))
    epoch = max(1, len(split.training) * slices // batch)
    budget = Budget(**facts["budget"]) if facts else Budget(recipe.epochs * epoch)
    if minutes or steps:
        step_limit = budget.steps + (steps or recipe.epochs * epoch)
        budget = replace(budget, step_limit=step_limit, second_limit=minutes and budget.seconds + 60 * minutes)
    if budget.spent >= 1:
        raise InputError(f"{run}: this run is finished; pass --minutes or --steps to train it further")

    torch.manual_seed(seed + budget.steps)
    optimiser = Optimiser(model.to(hardware), recipe)
    for name, tensor in optimiser.tensors().items() if saved else ():
        tensor.copy_(saved[name])
    sampler, held_out = samplers(split, recipe, hardware, seed + budget.steps)

    lessons = NamingLessons(sampler, load_other_scans(data / "other", say))

    said: set[str] = set()

    def say_left_out() -> None:
        for reason in sorted((sampler.pool.left_out | held_out.pool.left_out) - said):
            say(f"left out {reason}")
            said.add(reason)

    say_left_out()
    if not sampler.pool.rotates and (
        lost := [t for t, odds in zip(sampler.tasks, sampler.subject_odds(), strict=True) if not odds.any()]
    ):
        raise InputError(f"{data}: no scans that line up are left for {lost[0]}; move away those that were left out")

    def save(validation: Validation, loss: float) -> None:
        progress = {"steps": budget.steps, "seconds": round(budget.seconds, 1), "skipped": int(optimiser.skipped)}
        provenance = {
            **progress,
            "recipe": recipe.as_dict(),
            "subjects": len(split.training),
            "device": torch.cuda.get_device_name(hardware) if hardware.type == "cuda" else "cpu",
            "started_from": origin,
            "validation": validation.scores,
            "activation_peak": activation_peak(optimiser.average, held_out),
        }
        state = {"recipe": recipe.as_dict(), "seed": seed, "budget": asdict(budget), "split": names}
        state["started_from"] = origin
        write_bytes(run / RESUME_STATE, checkpoint.pack(optimiser.tensors(), state))
        write_bytes(run / checkpoint.CHECKPOINT, checkpoint.pack_model(optimiser.average, provenance))
        write_bytes(run / "samples.png", picture_grid(validation.picture, ["source", "synthetic", "real"]))
        write_json(run / "split.json", names)
        with (run / "log.jsonl").open("a") as log:
            print(json.dumps({**progress, "loss": loss, "validation": validation.scores}), file=log)
        scores = "  ".join(f"{task} {s['ssim']:.1f}/{s['psnr']:.1f}" for task, s in validation.scores.items())
        say_left_out()
        say(f"step {budget.steps}, {progress['skipped']} not finite, SSIM/PSNR: {scores}")

    def step() -> torch.Tensor:
        losses = sampler.losses(batch, OBJECTIVES[recipe.objective], optimiser.model)
        naming = hardware.type == "cuda" or budget.steps % CPU_STEPS_PER_LESSON == 0
        return optimiser.step(*losses, beside=lessons.loss(optimiser.model.classifier) if naming else None)

    saved_at, validated_at = budget.seconds, budget.steps
    bar_format = "{percentage:3.0f}%|{bar}| {elapsed}<{remaining}{postfix}"
    with closing(sampler.pool), tqdm(total=1, initial=budget.spent, bar_format=bar_format, disable=None) as bar:
        for loss in spend(budget, optimiser, step):
            sampler.pool.refresh(budget.steps)
            bar.set_postfix_str(f"step {budget.steps}, loss {loss:.4f}", refresh=False)
            bar.update(budget.spent - bar.n)
            due = budget.spent >= 1 or budget.seconds - saved_at >= SECONDS_BETWEEN_SAVES[hardware.type]
            epoch_ended = recipe.optimiser == "adam" and budget.steps - validated_at >= epoch
            if due or epoch_ended:
                validation = validate(optimiser.average, held_out)
                if epoch_ended:
                    budget.note_validation(validation.mean_ssim)
                    validated_at = budget.steps
                if due:
                    save(validation, loss)
                    saved_at = budget.seconds


def samplers(split: Split, recipe: Recipe, device: torch.device, seed: int) -> tuple[Sampler, Sampler]:
    """For training and for validation. Close the first one's pool when done."""
    depth = 1 if recipe.middle_slices_only else DEPTH
    with closing(Pool(split.validation[: MAX_SUBJECTS if depth == 1 else 24], depth, device)) as held_out:
        return Sampler(Pool(split.training, depth, device, seed), recipe), Sampler(held_out, recipe)


@torch.no_grad()
def activation_peak(model: Any, sampler: Sampler) -> float:
    """The largest intermediate value on real slices, with the sampler's noise on."""
    batches = [batch for task in range(len(sampler.tasks)) for batch in validation_batches(sampler, task)[:1]]
    with PeakRecorder() as recorder:
        for batch in batches:
            stack = batch.stack[: max(1, PEAK_SLICES // len(sampler.tasks))]
            noise = torch.randn(len(stack), model.architecture.noise_planes, *stack.shape[2:])
            model(stack, batch.task, noise.to(sampler.device))
    return recorder.peak


def _read_state(run: Path) -> tuple[dict[str, torch.Tensor], dict[str, Any]]:
    if not (run / RESUME_STATE).is_file():
        raise InputError(f"{run}: holds no run to resume; leave out --resume to start one")
    try:
        return checkpoint.unpack(str(run / RESUME_STATE))
    except ValueError as error:
        raise BundleError(f"{run / RESUME_STATE}: {error}") from error


def check_same_model(run: Path, recipe: Recipe) -> None:
    started = Recipe.from_dict(_read_state(run)[1]["recipe"]).architecture
    asked, unset = recipe.architecture, ("latent_skip", "draw_steps", "task_kernels", "labels", "tasks")
    other_task = len(asked.tasks) == 1 and asked.tasks != started.tasks
    if other_task or started != replace(asked, **{field: getattr(started, field) for field in unset}):
        raise InputError(f"{run}: was started with another preset, width or task; leave those options out to resume")
