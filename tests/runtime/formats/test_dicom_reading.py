import shutil
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import nibabel as nib
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

pydicom = pytest.importorskip("pydicom")

from dicom_series import (  # noqa: E402
    assert_same_in_world,
    classic_slices,
    enhanced,
    item,
    oblique_noise,
    save_slices,
    write_classic_series,
)
from pydicom.fileset import FileSet  # noqa: E402

from ptrt.runtime.catalogue.sessions import read_catalogue  # noqa: E402
from ptrt.runtime.core.errors import BackendUnavailable, InputError  # noqa: E402
from ptrt.runtime.formats.dicom.reading import read_series  # noqa: E402
from ptrt.runtime.formats.sources import check_one_patient, read_source  # noqa: E402
from ptrt.runtime.formats.volumes import read_scan  # noqa: E402

IMAGE = oblique_noise()


@pytest.fixture
def folder(tmp_path):
    return write_classic_series(IMAGE, tmp_path / "series")


def assert_refused(path, cause):
    with pytest.raises(InputError, match=cause) as refusal:
        read_series(path)
    message = str(refusal.value)
    assert message.startswith(str(path))
    assert "; " in message
    assert "\n" not in message


def test_a_known_slice_lands_at_its_known_place(tmp_path):
    slices = classic_slices(IMAGE, ImageOrientationPatient=[0, 1, 0, 0, 0, -1], PixelSpacing=[2, 3])
    for at, dataset in enumerate(slices):
        dataset.ImagePositionPatient = [10 - 4 * at, 20, 30]
    image = read_series(save_slices(slices, tmp_path)).image
    assert image.affine.tolist() == [[0, 0, 4, -10], [-3, 0, 0, -20], [0, -2, 0, 30], [0, 0, 0, 1]]
    assert np.array_equal(image.dataobj, IMAGE.dataobj)


def test_the_header_has_both_transforms_and_nothing_about_the_patient(folder):
    series = read_series(folder)
    header = series.image.header
    assert (header["qform_code"], header["sform_code"], header.get_xyzt_units()[0]) == (1, 1, "mm")
    assert read_scan(series.image).notes == ()
    assert not any(header[text].item() for text in ("descrip", "aux_file", "db_name", "intent_name", "data_type"))
    assert not header.extensions
    assert not series.image.extra
    assert "MRN4711" not in repr(series)
    assert series.files == tuple(sorted(folder.iterdir()))
    assert not series.contrast_enhanced


@given(seed=st.integers(0, 10_000), mirrored=st.booleans(), shear=st.floats(-0.12, 0.12), multi_frame=st.booleans())
def test_any_geometry_in_any_file_order(tmp_path_factory, seed, mirrored, shear, multi_frame):
    image = oblique_noise(seed, mirrored=mirrored, shear=shear)
    slices = classic_slices(image, InstanceNumber=1)
    slices = [slices[at] for at in np.random.default_rng(seed).permutation(len(slices))]
    folder = save_slices([enhanced(slices)] if multi_frame else slices, tmp_path_factory.mktemp("series"))
    assert_same_in_world(read_series(folder).image, image)


@pytest.mark.parametrize("multi_frame", [False, True])
def test_each_slice_has_its_own_rescale(tmp_path, multi_frame):
    slices = classic_slices(IMAGE, RescaleIntercept=-7)
    for at, dataset in enumerate(slices):
        dataset.RescaleSlope = 20.5 + at
    image = read_series(save_slices([enhanced(slices)] if multi_frame else slices, tmp_path)).image
    assert np.array_equal(image.dataobj, IMAGE.get_fdata() * (20.5 + np.arange(6)) - 7)


def test_an_enhanced_series_as_one_file_or_split_in_two(tmp_path):
    slices = classic_slices(IMAGE)
    assert_same_in_world(read_series(save_slices([enhanced(slices)], tmp_path / "a") / "IM0001.dcm").image, IMAGE)
    halves = save_slices([enhanced(slices[3:]), enhanced(slices[:3])], tmp_path / "b")
    assert_same_in_world(read_series(halves).image, IMAGE)


def test_a_folder_as_a_disc_has_it(tmp_path):
    slices, disc = classic_slices(IMAGE), tmp_path / "Zoë's disc.1"
    files = FileSet()
    for dataset in slices:
        files.add(dataset)
    files.write(disc)  # a DICOMDIR, and nested files without suffixes
    state = item(SOPClassUID=pydicom.uid.GrayscaleSoftcopyPresentationStateStorage, SOPInstanceUID="1.2.3")
    state.save_as(disc / "PS_0001", implicit_vr=True, enforce_file_format=True)
    for name, content in {"README": b"Open me", "Thumbs.db": bytes(999), "LOCKFILE": b"", "._IM1.dcm": b"x"}.items():
        (disc / name).write_bytes(content)
    save_slices(slices, disc / ".trash")
    series = read_series(disc)
    assert_same_in_world(series.image, IMAGE)
    assert len(series.files) == 6


@pytest.mark.parametrize(
    "syntax", ["ImplicitVRLittleEndian", "DeflatedExplicitVRLittleEndian", "ExplicitVRBigEndian", "no preamble"]
)
def test_uncompressed_encodings(tmp_path, syntax):
    for at, dataset in enumerate(classic_slices(IMAGE)):
        if syntax == "no preamble":
            del dataset.file_meta
            dataset.save_as(tmp_path / str(at), implicit_vr=True)
            continue
        dataset.file_meta.TransferSyntaxUID = getattr(pydicom.uid, syntax)
        if "Big" in syntax:
            dataset.PixelData = np.frombuffer(dataset.PixelData, "<i2").astype(">i2").tobytes()
        pydicom.dcmwrite(tmp_path / str(at), dataset, enforce_file_format=True)
    assert_same_in_world(read_series(tmp_path).image, IMAGE)


@pytest.mark.parametrize("syntax", ["JPEGLosslessProcess14_1", "JPEGLSLossless", "JPEG2000Lossless", "RLELossless"])
def test_compressed_encodings(folder, syntax):
    gdcm = pytest.importorskip("gdcm")
    for file in folder.iterdir():
        reader, change, writer = gdcm.ImageReader(), gdcm.ImageChangeTransferSyntax(), gdcm.ImageWriter()
        reader.SetFileName(str(file))
        assert reader.Read()
        change.SetTransferSyntax(gdcm.TransferSyntax(getattr(gdcm.TransferSyntax, syntax)))
        change.SetInput(reader.GetImage())
        assert change.Change()
        writer.SetFileName(str(file))
        writer.SetFile(reader.GetFile())
        writer.SetImage(change.GetOutput())
        assert writer.Write()
    assert pydicom.dcmread(file).file_meta.TransferSyntaxUID.is_compressed
    assert_same_in_world(read_series(folder).image, IMAGE)
    file.write_bytes(file.read_bytes()[:-100])
    assert_refused(folder, f"{file.name}.*truncated")


def test_a_compression_without_a_decoder_is_named(tmp_path):
    slices = classic_slices(IMAGE, PixelData=pydicom.encaps.encapsulate([b"video!"]))
    for dataset in slices:
        dataset.file_meta.TransferSyntaxUID = pydicom.uid.MPEG2MPML
    assert_refused(save_slices(slices, tmp_path), "no installed decoder.*MPEG2")


def test_rounded_positions_do_not_add_up(tmp_path):
    image = oblique_noise(shape=(4, 4, 60))
    slices = classic_slices(image)
    for dataset in slices:
        dataset.ImagePositionPatient = [round(value, 2) for value in dataset.ImagePositionPatient]
    corner = [3, 3, 59, 1]
    assert read_series(save_slices(slices, tmp_path)).image.affine @ corner == pytest.approx(
        image.affine @ corner, abs=0.01
    )


@pytest.mark.parametrize(
    ("tags", "given"),
    [
        *[({"ContrastBolusAgent": text}, False) for text in ("", " ", "none", "NONE", "No", "N/A", "-", "0", "0.0 ml")],
        *[({"ContrastBolusAgent": text}, False) for text in ("no contrast", "w/o", "Non-contrast", "nativ")],
        *[({"ContrastBolusAgent": text}, True) for text in ("Gadovist", "YES", "15 ml Dotarem", "Y", "Omniscan")],
        ({"ContrastBolusAgent": "", "ContrastBolusVolume": 0}, False),
        ({"ContrastBolusAgent": "", "ContrastBolusVolume": 12}, True),
        ({"ContrastBolusAgent": "none", "ContrastBolusVolume": 12}, False),
        ({"ContrastBolusIngredient": "GADOLINIUM"}, True),
        ({"ContrastBolusAgentSequence": [item(CodeMeaning="Gadobutrol")]}, True),
        ({"RequestedContrastAgent": "Gadovist"}, False),
    ],
)
def test_contrast_agent(tmp_path, tags, given):
    assert read_series(write_classic_series(IMAGE, tmp_path, **tags)).contrast_enhanced is given


@pytest.mark.parametrize("answer", ["YES", "NO"])
def test_an_enhanced_file_says_whether_its_agent_was_given_yet(tmp_path, answer):
    dataset = enhanced(classic_slices(IMAGE, ContrastBolusAgentSequence=[item(CodeMeaning="Gadobutrol")]))
    dataset.SharedFunctionalGroupsSequence[0].ContrastBolusUsageSequence = [item(ContrastBolusAgentAdministered=answer)]
    assert read_series(save_slices([dataset], tmp_path)).contrast_enhanced is (answer == "YES")


@pytest.mark.parametrize(
    ("lost", "cause"),
    [
        ([3], "1 slice is missing: IM0002.dcm and IM0004.dcm are 8 mm apart, not 4"),
        ([2, 3], "2 slices are missing: IM0001.dcm and IM0004.dcm"),
        ([2, 4, 6], "2 slices are missing: IM0001.dcm and IM0003.dcm"),
        ([2, 3, 4, 5, 6], "a single slice"),
    ],
)
def test_missing_slices(folder, lost, cause):
    for number in lost:
        (folder / f"IM{number:04d}.dcm").unlink()
    assert_refused(folder, cause)


def test_a_wrong_stated_spacing_is_not_a_missing_slice(tmp_path):
    assert_same_in_world(read_series(write_classic_series(IMAGE, tmp_path, SpacingBetweenSlices=2)).image, IMAGE)


def test_a_missing_frame(tmp_path):
    slices = classic_slices(IMAGE)
    assert_refused(save_slices([enhanced(slices[:2] + slices[3:])], tmp_path), "frame 2 of IM0001.dcm and frame 3")


def test_a_copied_file(folder):
    shutil.copy(folder / "IM0002.dcm", folder / "IM0002 (copy).dcm")
    assert_refused(folder, r"IM0002 \(copy\).dcm: is a duplicate of .*IM0002.dcm")


@pytest.mark.parametrize("is_enhanced", [False, True])
def test_a_dual_echo_series_is_its_t2(tmp_path, is_enhanced):
    common = {"SeriesInstanceUID": "1.2", "RepetitionTime": 3000}
    density = nib.Nifti1Image(np.ones(IMAGE.shape), IMAGE.affine)
    slices = classic_slices(density, EchoTime=12, **common) + classic_slices(IMAGE, EchoTime=100, **common)
    source = read_source(save_slices([enhanced(slices)] if is_enhanced else slices, tmp_path / "s3"))
    assert_same_in_world(source.scan.image, IMAGE)
    assert (source.named, set(source.files)) == ("t2", set((tmp_path / "s3").iterdir()))
    assert [scan.contrast for scan in read_catalogue(tmp_path).sessions[0].scans] == ["t2"]


@pytest.mark.parametrize("name", ["enhanced/IM_0001", "x/t1_enhanced.dcm"])
def test_the_format_s_name_tells_of_no_agent(tmp_path, name):
    path = tmp_path / name
    save_slices([enhanced(classic_slices(IMAGE))], path.parent, path.name)
    assert read_source(path).named == read_source(path.parent).named == "t1"


@pytest.mark.parametrize("other", [{"PatientID": "MRN2"}, {"PatientName": "Doe^J"}, {"PatientBirthDate": "19990101"}])
def test_two_studies_may_be_combined_and_two_patients_may_not(tmp_path, other):
    blanked = dict.fromkeys(other, "")
    first, later, stranger = (
        read_source(write_classic_series(IMAGE, tmp_path / str(at), **tags))
        for at, tags in enumerate([{}, blanked, other])
    )
    check_one_patient([first, read_source(IMAGE), later])
    with pytest.raises(InputError, match=r"2: has another patient ID, name or birth date than .*0; give one"):
        check_one_patient([first, later, stranger])


def test_several_series(folder):
    write_classic_series(IMAGE, folder / "other", SeriesNumber=8, SeriesDescription="flair")
    assert_refused(folder, r"2 series: 7 'head' \(IM0001.dcm and 5 more\), 8 'flair' \(other")


@pytest.mark.parametrize(
    ("count", "tags", "cause"),
    [
        (6, {}, r"series of volumes \(2 images at each of 6"),
        (6, {"EchoTime": 25}, r"several echoes \(12 to 25 ms"),
        (1, {}, "IM0001.dcm and IM0007.dcm are duplicates"),
    ],
)
def test_more_than_one_volume(tmp_path, count, tags, cause):
    slices = classic_slices(IMAGE)
    slices += classic_slices(IMAGE, SeriesInstanceUID=slices[0].SeriesInstanceUID, **tags)[:count]
    assert_refused(save_slices(slices, tmp_path / "classic"), cause)
    if count > 1:
        assert_refused(save_slices([enhanced(slices)], tmp_path / "enhanced"), cause)


@pytest.mark.parametrize(
    ("tags", "cause"),
    [
        ({"Modality": "CT"}, "modality is CT"),
        ({"PhotometricInterpretation": "RGB", "SamplesPerPixel": 3}, "colour"),
        ({"PhotometricInterpretation": "PALETTE COLOR"}, "colour"),
        ({"PhotometricInterpretation": "MONOCHROME1"}, "inverted"),
        ({"ImageType": ["ORIGINAL", "PRIMARY", "M", "MOSAIC"]}, "mosaic"),
        ({"ImageType": ["ORIGINAL", "PRIMARY", "P"]}, "phase"),
        ({"ImagePositionPatient": None}, "no usable ImagePositionPatient"),
        ({"ImageOrientationPatient": [0] * 6}, "impossible"),
        ({"PixelSpacing": [0, 1]}, "impossible"),
        ({"RescaleSlope": 0}, "slope is 0"),
        ({"NumberOfFrames": 2}, "frames have no positions"),
        ({"Rows": 60_000}, "40x60000x6 is over the limit"),
        ({"Rows": 2000, "Columns": 2000, "NumberOfFrames": 100}, "2000x2000x600 is over the limit"),
    ],
)
def test_unusable_kinds_of_image(tmp_path, tags, cause):
    assert_refused(write_classic_series(IMAGE, tmp_path, **tags), cause)


@pytest.mark.parametrize(
    ("tags", "cause"),
    [
        ({"ImageOrientationPatient": [0, 1, 0, 0, 0, -1]}, "IM0004.dcm lies in another plane"),
        ({"Rows": 20}, "IM0004.dcm has another size"),
        ({"PixelSpacing": [1, 1]}, "IM0004.dcm has another pixel size"),
        ({"ImagePositionPatient": [0, 0, 13]}, "unevenly spaced: IM0004.dcm is 1 mm off"),
        ({"ImagePositionPatient": [2, 0, 12]}, "unevenly spaced: IM0004.dcm is 2 mm off"),
    ],
)
def test_one_slice_that_does_not_fit(tmp_path, tags, cause):
    slices = classic_slices(nib.Nifti1Image(IMAGE.dataobj, np.diag([2, 2, 4, 1])))
    slices[3].update(tags)
    assert_refused(save_slices(slices, tmp_path), cause)


def test_a_last_slice_cut_short_anywhere_is_never_dropped(tmp_path):
    file = save_slices(classic_slices(IMAGE)[:3], tmp_path, name="IM{}") / "IM3"
    content = file.read_bytes()
    for length in [*range(0, 1400, 13), len(content) - 1]:
        file.write_bytes(content[:length])
        assert_refused(tmp_path, "IM3: .*truncated")


def test_paths_that_are_no_series(folder, tmp_path):
    assert_refused(folder / "IM0001.dcm", "a single slice.*give the folder")
    assert_refused(tmp_path / "absent", "no such file")
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes/README").write_text("nothing here")
    assert_refused(tmp_path / "notes", "no DICOM images")


def test_names_the_extra_when_pydicom_is_missing(folder, monkeypatch):
    monkeypatch.setitem(sys.modules, "pydicom", None)
    with pytest.raises(BackendUnavailable, match=r"\.\[dicom\]"):
        read_series(folder)


@pytest.mark.parametrize(
    ("name", "reference"),
    [
        ("philips_oblique_classic", "*_cl.nii.gz"),
        ("philips_oblique_enhanced", "*_enh_real.nii.gz"),
        ("siemens_sagittal_classic", "*_PMUlog.nii"),
    ],
)
def test_scanner_series_equal_dcm2niix(format_samples, name, reference):
    series = read_series(format_samples / "dicom" / name)
    assert_same_in_world(series.image, nib.load(next(format_samples.glob(f"dicom/ref/{reference}"))), tolerance=1e-4)
    assert not series.contrast_enhanced
    with pytest.raises(InputError, match="field map|parameter map" if "siemens" in name else "perfusion series"):
        read_source(format_samples / "dicom" / name)


def test_an_enhanced_file_needs_no_suffix(tmp_path):
    file = save_slices([enhanced(classic_slices(IMAGE))], tmp_path, name="IM_{:04d}") / "IM_0001"
    assert_same_in_world(read_source(file).scan.image, IMAGE)


@pytest.mark.parametrize(
    ("tags", "named"),
    [
        ({}, "t1"),
        ({"ContrastBolusAgent": "Gadovist"}, "t1c"),
        ({"SeriesDescription": "Ax T1 +C"}, "t1c"),
        ({"SeriesDescription": "T1 pre gd", "ContrastBolusAgent": "Gadovist"}, "t1"),
        ({"RepetitionTime": 4000, "EchoTime": 100}, "t2"),
        ({"SeriesDescription": "t2_tirm", "RepetitionTime": 9000, "EchoTime": 90, "InversionTime": 2500}, "flair"),
    ],
)
def test_the_tags_declare_the_contrast(tmp_path, tags, named):
    assert read_source(write_classic_series(IMAGE, tmp_path / "series", **tags)).named == named


def test_an_enhanced_file_has_its_times_in_groups(tmp_path):
    dataset = enhanced(classic_slices(IMAGE, EchoTime=90, RepetitionTime=None, ScanningSequence=None))
    shared = dataset.SharedFunctionalGroupsSequence[0]
    shared.MRTimingAndRelatedParametersSequence = [item(RepetitionTime=9000)]
    dataset.EchoPulseSequence = "SPIN"
    assert read_source(save_slices([dataset], tmp_path / "a")).named == "t2"
    shared.MRModifierSequence = [item(InversionTimes=2500.0)]
    assert read_source(save_slices([dataset], tmp_path / "b")).named == "flair"


def test_another_maker_s_synthetic_data_is_known(tmp_path, folder):
    assert read_source(write_classic_series(IMAGE, tmp_path / "other", SyntheticData="YES")).synthetic
    assert not read_source(folder).synthetic


def test_concurrent_reads_leave_the_warning_filters_alone(folder):
    read_series(folder)
    before = list(warnings.filters)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(read_series, [folder] * 16))
    assert warnings.filters == before
