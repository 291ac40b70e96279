"""Decides which cases are held out."""

from __future__ import annotations

import os
import unicodedata
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from fastcore.cli.common.errors import UserError
from fastcore.cli.common.json_files import read_json
from fastcore.cli.common.list_names import list_names
from fastcore.cli.scans import split_channel, split_ending
from fastcore.cli.train.cases.listing import Entry, Listing, read_listing

DEFAULT_FOLDS = 5
SPLITS = "splits_final.json"


@dataclass(frozen=True)
class Split:
    training: list[Entry]
    held_out: list[Entry]
    source: str  # where it comes from, in words


def read_split(data: Path, fold: int, splits: Path | None, had: list[list[str]] | None) -> tuple[Listing, Split]:
    """`had` has the file names of a resumed run's training cases, and of its held-out ones.

    A run that held out every fifth case goes on doing so, as its version may have passed over the split.
    """
    if had and splits is None:
        with suppress(UserError):
            split = every_fifth((listing := read_listing(data, plain=True)).entries, fold)
            if had == [[Path(entry.name).name for entry in part] for part in (split.training, split.held_out)]:
                return listing, split
    listing = read_listing(data)
    return listing, choose_split(listing, fold, splits)


def choose_split(listing: Listing, fold: int, splits: Path | None = None) -> Split:
    """The user's split, or else `every_fifth`. `splits` is a file in nnU-Net's form, and overrides any other."""
    entries, index = listing.entries, listing.index
    if splits is not None:
        return _from_file(entries, fold, splits)
    splits = _find_splits(index.resolve().parent)
    has_list, has_folds = any(e.is_validation for e in entries), any(e.fold is not None for e in entries)
    sources = {"a 'validation' list": has_list, "a 'fold' per case": has_folds, str(splits): splits is not None}
    sources |= {repr(key): True for key in list(listing.fold_lists)[:1]}
    if len(found := [name for name, is_present in sources.items() if is_present]) > 1:
        raise UserError(f"{index} is split by {' and by '.join(found)}; keep one of them, or pass --splits")
    if splits is not None:
        return _from_file(entries, fold, splits)
    if listing.fold_lists:
        return _from_fold_lists(listing, fold)
    if has_folds:
        return _by_fold(entries, fold, index)
    if not has_list:
        return every_fifth(entries, fold)
    if fold:
        raise UserError(f"--fold is {fold}, but {index} has one 'validation' list and no folds; drop --fold")
    return _divided(entries, [entry.is_validation for entry in entries], "the 'validation' list")


def every_fifth(entries: list[Entry], fold: int) -> Split:
    if fold >= (folds := min(DEFAULT_FOLDS, len(entries))):
        raise UserError(f"--fold is {fold}, but data that has no split of its own gets the folds 0 to {folds - 1}")
    is_held_out = [number % DEFAULT_FOLDS == fold for number in range(len(entries))]
    return _divided(entries, is_held_out, f"fold {fold}, every fifth case")


def _divided(entries: list[Entry], is_held_out: list[bool], source: str) -> Split:
    if all(is_held_out):
        raise UserError(f"{source} holds every case, which leaves none to train on")
    pairs = list(zip(entries, is_held_out, strict=True))
    return Split([entry for entry, out in pairs if not out], [entry for entry, out in pairs if out], source)


def _by_fold(entries: list[Entry], fold: int, index: Path) -> Split:
    if missing := [entry.name for entry in entries if entry.fold is None]:
        raise UserError(f"{index} gives a 'fold' to some cases, but none to {list_names(missing, 10)}")
    if fold not in (folds := sorted({entry.fold or 0 for entry in entries})):
        raise UserError(f"--fold is {fold}, but the folds in {index} are {list_names(list(map(str, folds)), 10)}")
    return _divided(entries, [entry.fold == fold for entry in entries], f"fold {fold} of {index.name}")


def _from_fold_lists(listing: Listing, fold: int) -> Split:
    lists, key, index = listing.fold_lists, f"validation_fold{fold}", listing.index
    if not lists.get(key):
        raise UserError(
            f"--fold is {fold}, but {index} lists no cases in {key!r}; it has {list_names(list(lists), 10)}"
        )
    held_out = {entry for entry in listing.entries if entry.images in lists[key]}
    training = set(listing.entries) - held_out
    if (listed := lists.get(f"train_fold{fold}")) is not None:
        training = {entry for entry in listing.entries if entry.images in listed}
    return _from_sets(listing.entries, training, held_out, f"fold {fold} of {index.name}")


def _from_sets(entries: list[Entry], training: set[Entry], held_out: set[Entry], source: str) -> Split:
    if both := sorted(entry.name for entry in training & held_out):
        raise UserError(f"{source} has {list_names(both, 10)} in both its training and its validation list")
    used = [entry for entry in entries if entry in training or entry in held_out]
    unused = f", which leaves {len(entries) - len(used)} case(s) unused" if len(used) < len(entries) else ""
    return _divided(used, [entry in held_out for entry in used], source + unused)


def _find_splits(folder: Path) -> Path | None:
    """Beside dataset.json, or where nnU-Net keeps it."""
    roots = [os.environ.get("nnUNet_preprocessed"), folder.parent.parent / "nnUNet_preprocessed"]  # noqa: SIM112
    for place in (folder, *(Path(root) / folder.name for root in roots if root)):
        if (place / SPLITS).exists():
            return place / SPLITS
        if (pickled := place / "splits_final.pkl").exists():
            raise UserError(f"{pickled} is a pickle, which is never loaded; save its list as {SPLITS} beside it")
    return None


def _from_file(entries: list[Entry], fold: int, path: Path) -> Split:
    folds = read_json(path)
    expected = f'{path} must hold a list of folds, each as {{"train": ["a", "b"], "val": ["c"]}}'
    if not isinstance(folds, list) or not folds:
        raise UserError(expected)
    if fold >= len(folds):
        raise UserError(f"--fold is {fold}, but {path} has the folds 0 to {len(folds) - 1}")
    lists = [folds[fold].get(key) for key in ("train", "val")] if isinstance(folds[fold], dict) else [None]
    if not all(isinstance(names, list) and names for names in lists):
        raise UserError(expected)
    known = _by_name(entries)
    written = [[unicodedata.normalize("NFC", str(name)) for name in names or ()] for names in lists]
    if unknown := [name for names in written for name in names if len(known.get(name, ())) != 1]:
        raise UserError(f"fold {fold} of {path} has names that match no case, or several: {list_names(unknown, 10)}")
    training, held_out = ({known[name][0] for name in names} for names in written)
    return _from_sets(entries, training, held_out, f"fold {fold} of {path.name}")


def _by_name(entries: list[Entry]) -> dict[str, list[Entry]]:
    """A case is known by its name, or else by that name less its ending, or else less its channel suffix too."""
    known: dict[str, list[Entry]] = {}
    for shorten in (lambda name: split_channel(split_ending(name)[0])[0], lambda name: split_ending(name)[0], str):
        level = defaultdict(list)
        for entry in entries:
            level[shorten(unicodedata.normalize("NFC", entry.name))].append(entry)
        known |= level
    return known
