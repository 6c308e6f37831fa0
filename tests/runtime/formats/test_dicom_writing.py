import errno
import shutil
import subprocess

import nibabel as nib
import numpy as np
import pytest

pydicom = pytest.importorskip("pydicom")

from dicom_series import (  # noqa: E402
    PATIENT,
    assert_same_in_world,
    classic_slices,
    enhanced,
    oblique_noise,
    save_slices,
    write_classic_series,
)

from ptrt.runtime.core.errors import OutputError  # noqa: E402
from ptrt.runtime.formats.dicom.reading import read_series  # noqa: E402
from ptrt.runtime.formats.dicom.writing import check_output_folder, write_series  # noqa: E402
from ptrt.runtime.formats.volumes import is_synthetic  # noqa: E402

IMAGE = oblique_noise()
GENERATED = {"oblique": {}, "mirrored": {"mirrored": True}}
SCANNED = ["philips_oblique_classic", "philips_oblique_enhanced", "siemens_sagittal_classic"]


def write(series, folder, peak=8000, description="T2 from T1"):
    """Write noise, and return it as an image."""
    voxels = np.random.default_rng(1).uniform(-peak / 3, peak, series.image.shape).clip(0).astype(np.float32)
    write_series(series, voxels, folder, description=description, target="t2")
    return nib.Nifti1Image(voxels, series.image.affine)


def datasets(folder):
    return [pydicom.dcmread(file) for file in sorted(folder.iterdir())]


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def dciodvfy(file):
    """Less what it says of Synthetic Data, which is newer than the dictionary of Debian's build."""
    return "\n".join(line for line in run("dciodvfy", file).splitlines() if "(0x0008,0x001c)" not in line)


def run(program, *arguments):
    if not shutil.which(program):
        pytest.skip(f"{program} is not installed")
    done = subprocess.run([program, *map(str, arguments)], capture_output=True, text=True, errors="replace")
    return done.stdout + done.stderr


def dcm2niix(folder):
    run("dcm2niix", "-g", "i", "-z", "n", "-f", folder.name, "-o", folder.parent, folder)
    return nib.load(folder.with_suffix(".nii"))


@pytest.fixture
def series(tmp_path):
    return read_series(write_classic_series(IMAGE, tmp_path / "study/in"))


@pytest.fixture(params=[*GENERATED, *SCANNED])
def any_series(request, tmp_path):
    if request.param in SCANNED:
        return read_series(request.getfixturevalue("format_samples") / "dicom" / request.param)
    return read_series(write_classic_series(oblique_noise(**GENERATED[request.param]), tmp_path / "in"))


@pytest.mark.parametrize("peak", [8000, 500])
def test_dciodvfy_finds_no_error(any_series, tmp_path, peak):
    write(any_series, tmp_path / "out", peak)
    report = dciodvfy(tmp_path / "out/0002.dcm")
    assert "MRImage" in report
    assert "Error" not in report
    assert "Error" not in run("dcentvfy", *(tmp_path / "out").iterdir())


@pytest.mark.parametrize(("peak", "tolerance"), [(8000, 0.5), (500, 2**-7)])
def test_dcm2niix_reads_it_back(any_series, tmp_path, peak, tolerance):
    written = write(any_series, tmp_path / "out", peak)
    assert_same_in_world(dcm2niix(tmp_path / "out"), written, tolerance)


def test_a_sheared_stack_keeps_its_shear(tmp_path):
    series = read_series(write_classic_series(oblique_noise(shear=0.1), tmp_path / "in"))
    written = write(series, tmp_path / "out")
    assert_same_in_world(read_series(tmp_path / "out").image, written, 0.5)
    # dcm2niix drops the shear of an MR stack, so the most it can show is that source and result line up.
    assert dcm2niix(tmp_path / "out").affine == pytest.approx(dcm2niix(tmp_path / "in").affine, abs=1e-3)


@pytest.mark.parametrize(("peak", "tolerance"), [(0, 0), (3, 2**-11), (500, 2**-7), (8000, 0.5), (100_000, 2)])
def test_values_survive_at_any_scale(series, tmp_path, peak, tolerance):
    written = write(series, tmp_path / "out", peak)
    back = read_series(tmp_path / "out").image
    assert_same_in_world(back, written, tolerance)
    assert not back.get_fdata()[written.get_fdata() == 0].any()
    assert ("RescaleSlope" in datasets(tmp_path / "out")[0]) is (peak != 8000)
    assert is_synthetic(back)
    assert read_series(tmp_path / "out").header.SyntheticData == "YES"
    assert not is_synthetic(series.image)


def test_a_new_derived_series_in_the_same_study(series, tmp_path):
    write(series, tmp_path / "out")
    write(series, tmp_path / "again")
    sources, results = datasets(tmp_path / "study/in"), datasets(tmp_path / "out")
    for source, result in zip(sources, results, strict=True):
        for keyword in (*PATIENT, "StudyInstanceUID", "FrameOfReferenceUID", "AccessionNumber", "ImagePositionPatient"):
            assert result[keyword].value == source[keyword].value
        assert result.SourceImageSequence[0].ReferencedSOPInstanceUID == source.SOPInstanceUID
        assert result.file_meta.MediaStorageSOPInstanceUID == result.SOPInstanceUID
        assert result.ImageType == ["DERIVED", "SECONDARY", "OTHER", "SYNTHETIC", "T2"]
        assert (result.SeriesDescription, result.SeriesNumber) == ("Synthetic T2 from T1", 20007)
    everything = sources + results + datasets(tmp_path / "again")
    assert len({dataset.SeriesInstanceUID for dataset in everything}) == 3
    assert len({dataset.SOPInstanceUID for dataset in everything}) == 18


def test_nothing_about_the_acquisition_is_inherited(tmp_path):
    slices = classic_slices(IMAGE, InversionTime=2500, SequenceName="tir2d", AcquisitionDate="20200506")
    slices[0].private_block(0x0029, "Acme", create=True).add_new(1, "LO", "secret")
    write(read_series(save_slices(slices, tmp_path / "in")), tmp_path / "out")
    result = datasets(tmp_path / "out")[0]
    assert (result.EchoTime, result.RepetitionTime, result.ScanningSequence) == (None, None, "RM")
    assert not {"InversionTime", "SequenceName", "FlipAngle", "AcquisitionDate"} & set(result.dir())
    assert b"Acme" not in (tmp_path / "out/0001.dcm").read_bytes()


def test_slices_point_to_their_source_frames(tmp_path):
    write(read_series(save_slices([enhanced(classic_slices(IMAGE)[::-1])], tmp_path / "in")), tmp_path / "out")
    frames = [result.SourceImageSequence[0].ReferencedFrameNumber for result in datasets(tmp_path / "out")]
    assert frames == [6, 5, 4, 3, 2, 1]


@pytest.mark.parametrize(("characters", "name"), [("ISO_IR 192", "王^小东"), (["", "ISO 2022 IR 87"], "山田^太郎")])
def test_names_keep_their_script_and_descriptions_stay_valid(tmp_path, characters, name):
    folder = write_classic_series(IMAGE, tmp_path / "in", SpecificCharacterSet=characters, PatientName=name)
    write(read_series(folder), tmp_path / "out", description="ptrt synthetic T1→T2\\" + "x" * 80)
    result = datasets(tmp_path / "out")[0]
    assert result.PatientName == name
    assert result.SeriesDescription == "ptrt synthetic T1?T2?" + "x" * 43


def test_a_heavily_anonymised_source_still_gives_a_valid_series(tmp_path):
    slices = classic_slices(IMAGE)
    for dataset in slices:
        for keyword in (*PATIENT, "StudyInstanceUID", "FrameOfReferenceUID", "SeriesNumber", "SliceThickness"):
            del dataset[keyword]
    series = read_series(save_slices(slices, tmp_path / "in"))
    write(series, tmp_path / "out")
    write(series, tmp_path / "sd")
    assert datasets(tmp_path / "out")[0].StudyInstanceUID == datasets(tmp_path / "sd")[0].StudyInstanceUID
    assert "Error" not in dciodvfy(tmp_path / "out/0001.dcm")


def test_bad_voxels_are_the_callers_error(series, tmp_path):
    for voxels in (np.zeros((2, 2, 2), np.float32), np.full(IMAGE.shape, np.nan, np.float32)):
        with pytest.raises(ValueError, match="voxels"):
            write_series(series, voxels, tmp_path / "out", description="", target="t2")
    assert not (tmp_path / "out").exists()


def test_a_full_disk_leaves_the_earlier_series(series, tmp_path, monkeypatch):
    write(series, tmp_path / "out")
    before, save = contents(tmp_path), pydicom.Dataset.save_as

    def fill_up(dataset, path, **options):
        if dataset.InstanceNumber == 4:
            raise OSError(errno.ENOSPC, "No space left on device")
        save(dataset, path, **options)

    monkeypatch.setattr(pydicom.Dataset, "save_as", fill_up)
    with pytest.raises(OutputError, match="No space left"):
        write(series, tmp_path / "out")
    assert contents(tmp_path) == before


def test_only_overwrite_replaces_our_own_series(series, tmp_path):
    out = tmp_path / "out"
    check_output_folder(out / "new/deep", overwrite=False, inputs=series.files)
    out.mkdir()
    check_output_folder(out, overwrite=False, inputs=series.files)
    write(series, out)
    with pytest.raises(OutputError, match="pass --overwrite"):
        check_output_folder(out, overwrite=False, inputs=series.files)
    check_output_folder(out, overwrite=True, inputs=series.files)
    (tmp_path / "link").symlink_to(out)
    written = write(series, tmp_path / "link", peak=3)
    assert_same_in_world(read_series(out).image, written, 0.001)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["link", "out", "study"]


@pytest.mark.parametrize("extra", ["notes", "hidden", "folder", "scan", "second series", "edited"])
def test_a_users_file_is_never_replaced(series, tmp_path, extra):
    out = tmp_path / "out"
    write(series, out)
    if extra in ("notes", "hidden"):
        (out / ("notes.txt" if extra == "notes" else ".notes")).write_text("mine")
    elif extra == "folder":
        (out / "mine").mkdir()
    elif extra == "scan":
        shutil.copy(series.files[0], out / "0001.dcm")
    elif extra == "second series":
        write(series, tmp_path / "other")
        shutil.copy(tmp_path / "other/0001.dcm", out / "kept.dcm")
    else:
        edited = datasets(out)[0]
        edited.file_meta.ImplementationClassUID = "1.2.3"
        edited.save_as(out / "0001.dcm")
    before = contents(tmp_path)
    with pytest.raises(OutputError, match="even --overwrite"):
        check_output_folder(out, overwrite=True, inputs=series.files)
    with pytest.raises(OutputError, match="even --overwrite"):
        write(series, out)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("name", ["study/in", "study", "study/in/out", "study/x/../in", "link", "link/out"])
def test_the_input_is_never_touched(series, tmp_path, name):
    (tmp_path / "link").symlink_to(tmp_path / "study/in")
    for inputs in (series.files, [tmp_path / "study/in"]):
        with pytest.raises(OutputError, match="input"):
            check_output_folder(tmp_path / name, overwrite=True, inputs=inputs)


def test_the_output_may_lie_beside_an_enhanced_file_and_a_mask(tmp_path):
    file = save_slices([enhanced(classic_slices(IMAGE))], tmp_path) / "IM0001.dcm"
    check_output_folder(tmp_path / "out", overwrite=False, inputs=[file, tmp_path / "mask.nii.gz"])


def test_places_that_cannot_become_a_series(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    for name, cause in {"file": "not a folder", "file/out": "cannot write", "here": "current folder"}.items():
        with pytest.raises(OutputError, match=cause):
            check_output_folder(tmp_path / name, overwrite=True, inputs=[])
