"""Write a nibabel image as a scanner would, sharing no code with ptrt's own writer."""

import nibabel as nib
import numpy as np
from pydicom import Dataset, uid
from pydicom.dataset import FileMetaDataset

PATIENT = {"PatientName": "Müller^Zoë", "PatientID": "MRN4711", "PatientBirthDate": "19610203", "PatientSex": "F"}


def item(**tags):
    dataset = Dataset()
    dataset.update(tags)
    return dataset


def decimals(values):
    return [f"{value:.6f}" for value in values]


def classic_slices(image, **tags):
    """One dataset per index of the last axis. Voxels are stored as int16, and `tags` are set on each."""
    affine = np.diag([-1, -1, 1, 1]) @ image.affine
    spacing = np.linalg.norm(affine[:3, :3], axis=0)
    voxels = np.rint(np.asanyarray(image.dataobj)).astype("<i2")
    common = {
        "SpecificCharacterSet": "ISO_IR 100",
        **PATIENT,
        "StudyInstanceUID": uid.generate_uid(),
        "SeriesInstanceUID": uid.generate_uid(),
        "FrameOfReferenceUID": uid.generate_uid(),
        "SOPClassUID": uid.MRImageStorage,
        "StudyDate": "20200506",
        "StudyTime": "101112",
        "StudyID": "1",
        "AccessionNumber": "ACC0815",
        "ReferringPhysicianName": "",
        "InstitutionName": "St Elsewhere",
        "Manufacturer": "Acme",
        "Modality": "MR",
        "SeriesNumber": 7,
        "SeriesDescription": "head",
        "BodyPartExamined": "BRAIN",
        "PatientPosition": "HFS",
        "PositionReferenceIndicator": "",
        "ImageType": ["ORIGINAL", "PRIMARY", "OTHER"],
        "ScanningSequence": "SE",
        "SequenceVariant": "NONE",
        "ScanOptions": "",
        "MRAcquisitionType": "2D",
        "RepetitionTime": 500,
        "EchoTime": 12,
        "EchoTrainLength": 1,
        "FlipAngle": 90,
        "ImageOrientationPatient": decimals((affine[:3, :2] / spacing[:2]).T.ravel()),
        "PixelSpacing": decimals(spacing[[1, 0]]),
        "SliceThickness": decimals(spacing[2:]),
        "SpacingBetweenSlices": decimals(spacing[2:]),
        "Rows": voxels.shape[1],
        "Columns": voxels.shape[0],
        "SamplesPerPixel": 1,
        "PhotometricInterpretation": "MONOCHROME2",
        "BitsAllocated": 16,
        "BitsStored": 16,
        "HighBit": 15,
        "PixelRepresentation": 1,
    }
    slices = []
    for at in range(voxels.shape[2]):
        own = {
            "SOPInstanceUID": uid.generate_uid(),
            "InstanceNumber": at + 1,
            "ImagePositionPatient": decimals(affine[:3] @ [0, 0, at, 1]),
            "PixelData": voxels[:, :, at].T.tobytes(),
        }
        dataset = item(**{**common, **own, **tags})
        dataset.file_meta = FileMetaDataset()
        dataset.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
        slices.append(dataset)
    return slices


def enhanced(slices):
    """The same slices as one multi-frame dataset, with the functional groups that a reader needs."""
    dataset = item(**{element.keyword: element.value for element in slices[0]})
    dataset.file_meta = FileMetaDataset(slices[0].file_meta)
    dataset.SOPClassUID = uid.EnhancedMRImageStorage
    dataset.NumberOfFrames = len(slices)
    dataset.PixelData = b"".join(one.PixelData for one in slices)

    def group(source, *keywords):
        for keyword in keywords:
            dataset.pop(keyword, None)
        return [item(**{keyword: source.get(keyword) for keyword in keywords if keyword in source})]

    dataset.SharedFunctionalGroupsSequence = [
        item(
            PlaneOrientationSequence=group(slices[0], "ImageOrientationPatient"),
            PixelMeasuresSequence=group(slices[0], "PixelSpacing", "SliceThickness", "SpacingBetweenSlices"),
        )
    ]
    dataset.PerFrameFunctionalGroupsSequence = [
        item(
            PlanePositionSequence=group(one, "ImagePositionPatient"),
            PixelValueTransformationSequence=group(one, "RescaleSlope", "RescaleIntercept"),
            MREchoSequence=[item(EffectiveEchoTime=float(one.EchoTime))],
        )
        for one in slices
    ]
    del dataset.EchoTime
    return dataset


def save_slices(slices, folder, name="IM{:04d}.dcm"):
    folder.mkdir(parents=True, exist_ok=True)
    for number, dataset in enumerate(slices, 1):
        dataset.save_as(folder / name.format(number), enforce_file_format=True)
    return folder


def write_classic_series(image, folder, **tags):
    """Write `image` as IM0001.dcm and so on, and return the folder. `tags` are DICOM keywords."""
    return save_slices(classic_slices(image, **tags), folder)


def oblique_noise(seed=0, shape=(40, 44, 6), mirrored=False, shear=0.0):
    """Noise on a randomly turned grid of 1.5 x 2 x 4 mm, so that any flip or swap shows."""
    rng = np.random.default_rng(seed)
    turn = nib.quaternions.quat2mat(rng.standard_normal(4))
    grid = np.array([[1.5, 0, 0], [0, 2, 4 * shear], [0, 0, -4 if mirrored else 4]])
    affine = nib.affines.from_matvec(turn @ grid, rng.uniform(-120, 120, 3))
    return nib.Nifti1Image(rng.integers(0, 3000, shape, dtype=np.int16), affine)


def assert_same_in_world(actual, expected, tolerance=0):
    # Match axes to one another, not to RAS, which is ambiguous for a grid turned by 45 degrees.
    actual = actual.as_reoriented(nib.io_orientation(np.linalg.inv(expected.affine) @ actual.affine))
    np.testing.assert_allclose(actual.affine, expected.affine, rtol=0, atol=1e-3)
    np.testing.assert_allclose(actual.get_fdata(), expected.get_fdata(), rtol=0, atol=tolerance)


def write_exam(folder, series, flat=False, **tags):
    """One study. `series` has an image and its tags for each subfolder, or with `flat` for each prefix."""
    study = {"StudyInstanceUID": uid.generate_uid(), **tags}
    for number, (name, (image, own)) in enumerate(series.items(), 1):
        slices = classic_slices(image, **{**study, "SeriesNumber": number, **own})
        save_slices(slices, folder if flat else folder / name, f"{name * flat}IM{{:04d}}.dcm")
    return folder


T1_TAGS = {"RepetitionTime": 500, "EchoTime": 12}
T2_TAGS = {"RepetitionTime": 4000, "EchoTime": 100}
