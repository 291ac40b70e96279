"""Reads one case's files, and prepares them for the network."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from fastcore.cli.common.errors import UserError
from fastcore.cli.scans import Scan, number_labels, read_image, read_label
from fastcore.cli.scans.labels import Labels
from fastcore.cli.stored_run.plan import Plan
from fastcore.cli.train.cases.listing import Entry
from fastcore.cli.train.cases.task import Case


@dataclass(frozen=True)
class ReadOptions:
    channels: int | None = None  # as many as dataset.json names, which decides whether a picture's alpha counts
    by_index: bool = False  # match each label to its image by index, whatever its affine says
    stock: bool = False  # resample with MONAI's own Compose
    declared: Labels | None = None  # dataset.json's, whose values go to the segments of the same names
    reads_units: bool = True  # False for a resumed run whose plan is from scans read without them


def read_scans(image_paths: Sequence[Path], label_path: Path, options: ReadOptions) -> tuple[Scan, Scan]:
    """The image, and its label's own values on the image's grid."""
    image = read_image(image_paths, options.channels)
    label = read_label(label_path, image.header, options.declared, options.by_index)
    if not options.reads_units and (former := image.header.former_affine) is not None:
        image = replace(image, header=replace(image.header, affine=former))
    return image, label


def read_case(
    name: str,
    image_paths: Sequence[Path],
    label_path: Path,
    labels: Labels,
    plan: Plan | None = None,
    options: ReadOptions | None = None,
) -> Case:
    """The case as `plan` prepares it. Its checksum is left at 0, and its label's values are not checked."""
    options = options or ReadOptions()
    image, label = read_scans(image_paths, label_path, options)
    try:
        prepared, placement = (plan or Plan()).prepare(image.voxels, image.header.affine, options.stock)
    except UserError as error:
        raise UserError(f"{image.header.path} {error}") from None
    classes = number_labels(label.voxels, labels.values)
    return Case(name, prepared, placement.labels_to_network(classes), 0, placement, classes)


@dataclass(frozen=True)
class CasesOnDisk(Sequence[Case]):
    """Cases that have passed their survey. Each is read and prepared whenever it is asked for."""

    entries: list[Entry]
    checksums: list[int]
    labels: Labels
    plan: Plan
    options: ReadOptions

    def __len__(self) -> int:
        return len(self.entries)

    def __getitem__(self, index: Any) -> Any:
        entry = self.entries[index]
        case = read_case(entry.name, entry.images, entry.label, self.labels, self.plan, self.options)
        return replace(case, checksum=self.checksums[index])
