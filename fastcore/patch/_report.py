"""The report of what was replaced, what ran stock code and why, what the checks found, and where the time went."""

from __future__ import annotations

import os
import time
from dataclasses import dataclass

from fastcore.patch._log import Entry, Log
from fastcore.patch._options import PARTS, Options

_MAX_NOTES = 6  # for each entry


@dataclass(frozen=True, repr=False)
class Report:
    """What :func:`report` returns. It prints as the report at exit does.

    A name is that of a class or function, or for a ``Compose`` or a loader, of its first and last transforms.

    Args:
        replaced: for each name, how many calls ran fastcore's code.
        fallbacks: for each name, why some calls, or some of its transforms or layers, ran stock code.
        differences: for each name that was checked, the largest difference from the stock code, as a share of the
            largest value in the same array. Arrays of whole numbers, such as labels, do not count here.
        beyond_rounding: the names whose check found more than rounding, in values, labels, shapes or types.
        warnings: likely mistakes in the program, such as ranks that draw the same augmentation.
        seconds: where the main thread's time went.
        text: the report as it prints.
    """

    replaced: dict[str, int]
    fallbacks: dict[str, list[str]]
    differences: dict[str, float]
    beyond_rounding: list[str]
    warnings: list[str]
    seconds: dict[str, float]
    text: str

    def __repr__(self) -> str:
        return self.text


def make_report(log: Log, options: Options) -> Report:
    entries = [entry for entry in log.entries.values() if entry.calls or entry.fallbacks]
    entries.sort(key=lambda entry: [*PARTS, "other"].index(entry.part))
    seconds = dict(sorted(log.seconds.items(), key=lambda item: -item[1]))
    seconds["other"] = max(time.perf_counter() - log.started - sum(seconds.values()), 0.0)
    beyond_rounding = [entry.name for entry in entries if entry.difference.is_beyond_rounding]
    lines = [_heading(entries, options), *_table(entries)]
    if options.checked_calls:
        lines.append(_verdict(entries, beyond_rounding))
    lines += [f"warning: {text}" for text in log.warnings]
    times = ", ".join(f"{activity} {value:.1f}" for activity, value in seconds.items() if value >= 0.05)
    lines.append(f"time: {sum(seconds.values()):.1f} s" + f" ({times})" * bool(times))
    return Report(
        {entry.name: entry.calls for entry in entries if entry.calls},
        {entry.name: [*entry.fallbacks, *entry.notes] for entry in entries if entry.fallbacks or entry.notes},
        {entry.name: entry.difference.relative for entry in entries if entry.comparisons},
        beyond_rounding,
        list(log.warnings),
        seconds,
        "\n".join(lines),
    )


def text_at_exit(report: Report) -> str:
    """Of several ranks, the first prints its report, and another only one that needs attention."""
    rank = next(filter(None, map(os.environ.get, ("RANK", "LOCAL_RANK", "SLURM_PROCID"))), "0")
    if rank == "0":
        return str(report)
    return f"rank {rank}: {report}" if report.warnings or report.beyond_rounding else ""


def _heading(entries: list[Entry], options: Options) -> str:
    off = f" (switched off: {', '.join(sorted(options.disabled))})" if options.disabled else ""
    return f"fastcore replaced{off}:" if entries else f"fastcore found nothing to replace{off}"


def _table(entries: list[Entry]) -> list[str]:
    rows = [(entry.part, entry.name, _calls(entry.calls), _check(entry)) for entry in entries]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = []
    for entry, (part, name, calls, check) in zip(entries, rows, strict=True):
        lines.append(f"  {part:{widths[0]}}  {name:{widths[1]}}  {calls:>{widths[2]}}  {check}".rstrip())
        notes = [f"stock code ran in {_calls(count)}: {reason}" for reason, count in entry.fallbacks.items()]
        notes += entry.notes
        if len(notes) > _MAX_NOTES:
            notes[_MAX_NOTES - 1 :] = [f"and {len(notes) - _MAX_NOTES + 1} more"]
        lines += [f"  {'':{widths[0]}}    {note}" for note in notes]
    return lines


def _calls(count: int) -> str:
    return f"{count} call{'s' * (count != 1)}"


def _check(entry: Entry) -> str:
    if not entry.comparisons:
        return ""
    found = entry.difference
    findings = [found.mismatch] if found.mismatch else []
    if found.relative:
        findings.append(f"differs by {found.absolute:.1e} ({found.relative:.1e} of the largest value)")
    if found.differing_labels:
        findings.append(f"{found.differing_labels} of {found.labels} labels differ")
    return "MORE THAN ROUNDING: " * found.is_beyond_rounding + ("; ".join(findings) or "equal to stock")


def _verdict(entries: list[Entry], beyond_rounding: list[str]) -> str:
    compared = _calls(sum(entry.comparisons for entry in entries))
    if not beyond_rounding:
        return f"check: compared {compared} with the stock code, and found no more than rounding"
    flags = " ".join(dict.fromkeys(f"--no-{entry.part}" for entry in entries if entry.difference.is_beyond_rounding))
    return f"check: compared {compared} with the stock code, and found MORE THAN ROUNDING. {flags} runs stock code"
