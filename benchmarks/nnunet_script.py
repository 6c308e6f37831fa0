"""Trains and runs nnU-Net v2. This file runs in nnU-Net's own environment, so it imports nothing of ptrt.

Usage: `train FOLDER DEVICE THREADS MINUTES`, or `predict FOLDER DEVICE THREADS CASES...`
"""

import json
import os
import sys
import time
from importlib.metadata import version
from pathlib import Path
from typing import Any

DATASET_ID, DATASET, PLANS, CONFIGURATION = 1, "Dataset001_Tumours", "small", "2d"
RAW, FACTS, PREDICTED = "raw", "training.json", "labels"
AUGMENTING_PROCESSES = "nnUNet_n_proc_DA"
SPACING_MM, BATCH, FIRST_WIDTH, WIDEST = 2.0, 8, 16, 128


def _small_plan(folder: Path, threads: int) -> dict[str, Any]:
    """nnU-Net's own plan for slices at this spacing, with a narrower network, a small batch and linear resampling."""
    from nnunetv2.experiment_planning import plan_and_preprocess_api as api

    api.extract_fingerprints([DATASET_ID], num_processes=threads, clean=True)
    api.plan_experiments([DATASET_ID], overwrite_target_spacing=(SPACING_MM,) * 3, overwrite_plans_name=PLANS)
    file = folder / "preprocessed" / DATASET / f"{PLANS}.json"
    plans = json.loads(file.read_bytes())
    own = plans["configurations"][CONFIGURATION]
    network = own["architecture"]["arch_kwargs"]
    network["features_per_stage"] = [min(FIRST_WIDTH * 2**stage, WIDEST) for stage in range(network["n_stages"])]
    own["batch_size"], own["resampling_fn_data_kwargs"]["order"] = BATCH, 1
    own["use_mask_for_norm"] = [True] * len(own["use_mask_for_norm"])  # its choice for BraTS, unless that is cropped
    file.write_text(json.dumps(plans, indent=1), encoding="utf-8")
    api.preprocess([DATASET_ID], PLANS, (CONFIGURATION,), (threads,))
    return plans


def train(folder: Path, device: Any, threads: int, minutes: float) -> None:
    """nnU-Net's own trainer, with its rate decaying over the time in place of 1,000 epochs."""
    import torch
    from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer

    plans = _small_plan(folder, threads)
    if device.type == "cpu":  # they would only take turns with the network
        os.environ[AUGMENTING_PROCESSES] = "0"
    dataset = json.loads((folder / RAW / DATASET / "dataset.json").read_bytes())
    trainer = nnUNetTrainer({**plans, "continue_training": False}, CONFIGURATION, "all", dataset, device)
    trainer.on_train_start()
    steps, started = 0, time.monotonic()
    while (spent := (time.monotonic() - started) / (60 * minutes)) < 1:
        trainer.lr_scheduler.step(spent * trainer.num_epochs)
        trainer.train_step(next(trainer.dataloader_train))
        steps += 1
    trainer.on_train_end()
    facts = {
        "nnunet": version("nnunetv2"),
        "minutes": minutes,
        "steps": steps,
        "batch": BATCH,
        "patch": plans["configurations"][CONFIGURATION]["patch_size"],
        "spacing_mm": SPACING_MM,
        "parameters": sum(map(torch.numel, trainer.network.parameters())),
        "subjects": dataset["numTraining"],
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else f"CPU threads: {threads}",
    }
    (folder / FACTS).write_text(json.dumps(facts), encoding="utf-8")


def predict(folder: Path, device: Any, cases: list[Path]) -> None:
    """Label each folder of cases into a folder inside it."""
    from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor

    on_gpu = device.type == "cuda"
    predictor = nnUNetPredictor(
        use_mirroring=False, perform_everything_on_device=on_gpu, device=device, allow_tqdm=False
    )
    model = folder / "results" / DATASET / f"nnUNetTrainer__{PLANS}__{CONFIGURATION}"
    predictor.initialize_from_trained_model_folder(str(model), ("all",))
    for one in cases:
        (one / PREDICTED).mkdir()
        predictor.predict_from_files_sequential(str(one), str(one / PREDICTED))


def main(job: str, folder_name: str, device_name: str, thread_count: str, *rest: str) -> None:
    folder, threads = Path(folder_name).resolve(), int(thread_count)
    os.environ |= {f"nnUNet_{part}": str(folder / part) for part in (RAW, "preprocessed", "results")}
    os.environ |= {"nnUNet_wandb_enabled": "0", "HF_HUB_OFFLINE": "1", "nnUNet_def_n_proc": thread_count}
    os.environ[AUGMENTING_PROCESSES] = thread_count
    import torch

    torch.set_num_threads(threads)
    torch.manual_seed(0)
    best = "cuda" if torch.cuda.is_available() else "cpu"
    device = torch.device(best if device_name == "auto" else device_name)
    if job == "train":
        train(folder, device, threads, float(*rest))
    else:
        predict(folder, device, list(map(Path, rest)))


if __name__ == "__main__":
    main(*sys.argv[1:])
