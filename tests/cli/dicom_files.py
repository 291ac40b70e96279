"""Writes DICOM as scanners and editors do, with pydicom and highdicom. Voxels are (x, y, z), and affines in RAS."""

import copy

import highdicom
import imagecodecs
import nibabel
import numpy as np
from pydicom import Dataset, FileMetaDataset, uid
from pydicom.encaps import encapsulate
from pydicom.sr.coding import Code
from pydicom.valuerep import format_number_as_ds

from tests.cli.scan_files import LPS, OBLIQUE

ENCODERS = {
    uid.JPEGLosslessSV1: lambda frame: imagecodecs.jpeg8_encode(frame.view("u2"), lossless=True, bitspersample=16),
    uid.JPEGLSLossless: lambda frame: imagecodecs.jpegls_encode(frame.view("u2")),
    uid.JPEG2000Lossless: lambda frame: imagecodecs.jpeg2k_encode(frame, codecformat="j2k", reversible=True),
}


def item(**fields):
    dataset = Dataset()
    dataset.update(fields)
    return dataset


def instance(kind, frames=None, syntax=uid.ExplicitVRLittleEndian, **fields):
    """`frames` is (frames, rows, columns)."""
    dataset = item(SOPClassUID=kind, SOPInstanceUID=uid.generate_uid(), Modality="CT", SeriesInstanceUID="1.2.3.4")
    dataset.update({"StudyInstanceUID": "1.2.3", "FrameOfReferenceUID": "1.2.5", "ImageType": ["ORIGINAL", "PRIMARY"]})
    dataset.update(dict.fromkeys(["PatientID", "PatientName", "PatientBirthDate", "PatientSex"]))
    dataset.update(dict.fromkeys(["StudyID", "StudyDate", "StudyTime", "AccessionNumber"]))
    dataset.file_meta = FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian if syntax == uid.RLELossless else syntax
    if frames is not None:
        frames, bits = np.ascontiguousarray(frames), 8 * frames.itemsize
        dataset.update({"Rows": frames.shape[1], "Columns": frames.shape[2], "SamplesPerPixel": 1})
        dataset.update({"BitsAllocated": bits, "BitsStored": bits, "HighBit": bits - 1})
        dataset.PixelRepresentation, dataset.PhotometricInterpretation = int(frames.dtype.kind == "i"), "MONOCHROME2"
        encoded = encapsulate(list(map(ENCODERS[syntax], frames))) if syntax in ENCODERS else frames.tobytes()
        dataset.add_new("PixelData", "OB" if syntax in ENCODERS else "OW", encoded)
    dataset.update(fields)
    if syntax == uid.RLELossless:
        dataset.compress(syntax)
    return dataset


def save(path, dataset):
    path.parent.mkdir(parents=True, exist_ok=True)
    dataset.save_as(path, enforce_file_format=True)
    return path


def save_all(folder, datasets, ending=".dcm"):
    """The files' names are not in the order of the datasets."""
    for number, dataset in zip(np.random.default_rng(0).permutation(len(datasets)), datasets, strict=True):
        save(folder / f"IM{number}{ending}", dataset)
    return folder


def plane(z, affine=OBLIQUE):
    lps, spacing = LPS @ affine, nibabel.affines.voxel_sizes(affine)
    fields = {
        "ImagePositionPatient": (lps @ (0, 0, z, 1))[:3],
        "ImageOrientationPatient": (lps[:3, :2] / spacing[:2]).T.ravel(),
        "PixelSpacing": spacing[1::-1],
        "SliceThickness": spacing[2:],
    }
    return {key: [format_number_as_ds(round(each, 7)) for each in value.tolist()] for key, value in fields.items()}


def slices(voxels, affine=OBLIQUE, heights=None, kind=uid.CTImageStorage, first=1, **fields):
    """`heights` are in steps of the affine."""
    return [
        instance(kind, voxels.T[[n]], **{"InstanceNumber": first + n, **plane(z, affine), **fields})
        for n, z in enumerate(range(voxels.shape[2]) if heights is None else heights)
    ]


def enhanced(voxels, heights, affine=OBLIQUE, own=None, **fields):
    """`own` has more functional groups for each frame."""
    shared = plane(0, affine)
    groups = item(
        PlaneOrientationSequence=[item(ImageOrientationPatient=shared["ImageOrientationPatient"])],
        PixelMeasuresSequence=[item(PixelSpacing=shared["PixelSpacing"], SliceThickness=shared["SliceThickness"])],
    )
    frames = [
        item(PlanePositionSequence=[item(ImagePositionPatient=plane(z, affine)["ImagePositionPatient"])], **more)
        for z, more in zip(heights, own or [{}] * len(heights), strict=True)
    ]
    fields |= {"SharedFunctionalGroupsSequence": [groups], "PerFrameFunctionalGroupsSequence": frames}
    return instance(uid.EnhancedCTImageStorage, voxels.T, NumberOfFrames=len(frames), **fields)


def segmentation(sources, masks, kind="BINARY", **options):
    """`masks` maps each segment's name to its voxels."""
    organ = Code("91772007", "SCT", "Organ")
    segments = [highdicom.seg.SegmentDescription(n, name, organ, organ, "MANUAL") for n, name in enumerate(masks, 1)]
    pixels = np.stack([mask.T for mask in masks.values()], -1).astype(np.float32 if kind == "FRACTIONAL" else np.uint8)
    identity = ("1.2.3.9", 9, uid.generate_uid(), 1, "maker", "model", "1", "1")
    return highdicom.seg.Segmentation(copy.deepcopy(sources), pixels, kind, segments, *identity, **options)
