"""Small phantoms for cohorts, and ways to read what a run made."""

import csv
from functools import cache

import nibabel as nib
from phantoms import phantom

TASK = {"source": "t1", "target": "t2"}


@cache
def small(contrast="t1", seed=0):
    image = phantom(contrast, seed, shape=(66, 78, 16), spacing=(2, 2, 7))
    image.header.set_xyzt_units("mm")
    image.header["descrip"] = b"Jane Doe"
    return image


def put(path, contrast="t1", seed=0):
    path.parent.mkdir(parents=True, exist_ok=True)
    nib.save(small(contrast, seed), path)
    return path


def outputs(records):
    return [record.output for record in records]


def table(out):
    with (out / "summary.csv").open() as stream:
        return list(csv.DictReader(stream))
