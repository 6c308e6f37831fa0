"""Train the brain extractor, or score the one that ships."""

import random
import sys
from functools import partial
from pathlib import Path
from typing import Annotated

import torch
import typer

from ptrt.runtime.core.errors import Refusal
from ptrt.training.extractor import shipping
from ptrt.training.extractor.anatomies import collect, labelled_heads
from ptrt.training.extractor.fitting import fit
from ptrt.training.extractor.scoring import print_scores
from ptrt.training.heads import HELD_OUT

Heads = Annotated[
    Path,
    typer.Argument(help="SUBJECT/SUBJECT_t1.nii.gz, or t2 or flair, each with a SUBJECT_t1_brain_mask.nii.gz or so."),
]
HeldOut = Annotated[list[str] | None, typer.Option(help="Part of a held-out patient's name. Repeat it for each.")]
OUR_HELD_OUT = ["patient04", *HELD_OUT]

app = typer.Typer(help=__doc__, add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)


@app.command()
def train(
    heads: Heads,
    brains: Annotated[Path, typer.Argument(help="Stripped BraTS subjects, with their tumour labels.")],
    out: Annotated[Path, typer.Option(help="Where the graphs and their probes go.")],
    start: Annotated[Path | None, typer.Option(help="Go on from the networks in this folder.")] = None,
    minutes: Annotated[float, typer.Option(min=0.001)] = 30,
    rate: Annotated[float, typer.Option(min=0, help="A factor on the learning rate.")] = 1.0,
    hold_out: HeldOut = None,
    threads: Annotated[int, typer.Option(min=1)] = 1,
    seed: int = 0,
) -> None:
    """Train all three networks. A T1 that has no mask is labelled by deepbet."""
    torch.manual_seed(seed)
    random.seed(seed)
    networks = shipping.load(start)
    collection = collect(heads, brains, hold_out or OUR_HELD_OUT)
    torch.set_num_threads(threads)
    fit(networks, collection, minutes, rate, partial(shipping.save, out))


@app.command()
def score(heads: Heads, hold_out: HeldOut = None) -> None:
    """The shipped extractor's Dice on held-out patients, and how many slabs of their heads pass for brains."""
    names = hold_out or OUR_HELD_OUT
    print_scores(labelled_heads(heads, lambda subject: any(name in subject for name in names)))


if __name__ == "__main__":
    try:
        app()
    except Refusal as error:
        print(error, file=sys.stderr)
        sys.exit(2)
