"""Using a profile without PyTorch. The archive holds a tiny model, and what `ptrt adapt` made of it."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from phantoms import phantom
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

from ptrt.runtime import BundleError, OutputError, Synthesizer
from ptrt.runtime.bundle import profiles
from ptrt.runtime.serving.repository import write_repository

pytestmark = pytest.mark.plain_install


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    shutil.unpack_archive(Path(__file__).parents[2] / "released/format-3.tar.xz", folder)
    return folder / "bundle", folder / "site.profile"


@pytest.mark.parametrize("path", [("cpu", "int8"), ("onnx-cpu", "fp32")], ids="-".join)
def test_a_released_profile_answers_its_probe_and_draws_its_site_s_contrast(released, path):
    bundle, profile = released
    source, real = phantom("t1", seed=9), phantom("t2", seed=9).get_fdata() ** 1.4  # as the site's T2 was drawn

    def error(profile):
        with Synthesizer(bundle, profile=profile, backend=path[0], precision=path[1]) as synthesizer:
            made = synthesizer.run(source, source="t1").image.get_fdata()
        return np.abs(made * (made * real).sum() / (made**2).sum() - real).mean()

    assert error(profile) < 0.8 * error(None)


def test_another_bundle_refuses_it(released, ptrt, tmp_path):
    phantom("t1").to_filename(tmp_path / "t1.nii")
    done = ptrt("synth", "t1.nii", "out.nii", "--profile", released[1], status=2, cwd=tmp_path)
    assert "site.profile: was made for the model" in done.stderr and not (tmp_path / "out.nii").exists()


@given(place=st.floats(0, 1, exclude_max=True), cut=st.booleans())
def test_any_damage_is_refused(released, tmp_path_factory, place, cut):
    content = bytearray(released[1].read_bytes())
    at = int(place**4 * len(content))  # most often in the header
    content[at:] = b"" if cut else bytes([content[at] ^ 0x55]) + content[at + 1 :]
    (damaged := tmp_path_factory.getbasetemp() / "damaged.profile").write_bytes(content)
    with pytest.raises(BundleError, match=r"damaged\.profile: (is not a whole profile|was written by a newer)"):
        profiles.open_bundle(released[0], damaged)


def test_what_is_no_profile_of_this_release_is_refused(released, tmp_path, monkeypatch):
    bundle, profile = released
    with safe_open(profile, "np") as stored:
        facts = json.loads(stored.metadata()["ptrt_profile"])
    save_file(load_file(profile), tmp_path / "newer", {"ptrt_profile": json.dumps(facts | {"format_version": 99})})
    for path, cause in (
        (tmp_path / "newer", "newer ptrt"),
        (tmp_path, "is no file"),
        (bundle / "weights.safetensors", "not a whole"),
    ):
        with pytest.raises(BundleError, match=cause):
            profiles.open_bundle(bundle, path)
    monkeypatch.setattr(profiles, "MOST_BYTES", 1000)
    with pytest.raises(BundleError, match="it is over"):
        profiles.open_bundle(bundle, profile)


def test_a_served_model_carries_its_bundle_and_profile(released, tmp_path):
    folder = write_repository(tmp_path, model=released[0], profile=released[1]) / "1"
    settings = json.loads((folder / "settings.json").read_text())
    carried = profiles.open_bundle(folder / settings["model"], folder / settings["profile"])
    assert (carried.overlay.name, carried.overlay.hash) == (
        "site.profile",
        profiles.open_bundle(*released).overlay.hash,
    )
    assert all(carried.read(name) for name in carried.manifest["files"])


def test_no_output_replaces_the_profile_or_the_bundle(released, tmp_path):
    with Synthesizer(released[0], profile=released[1]) as synthesizer:
        result = synthesizer.run(phantom("t1"), source="t1")
    for file in (released[1], released[0] / "manifest.json"):
        with pytest.raises(OutputError, match="also an input"):
            result.save(tmp_path / "out.nii", report=file, overwrite=True)
