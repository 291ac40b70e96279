"""The report of what was replaced, what ran stock code and why, what the checks found, and where the time went."""

from __future__ import annotations

import json
import os
from collections import Counter
from dataclasses import asdict, dataclass
from typing import Any

from fastcore.patch._log import Entry, Log
from fastcore.patch._options import PARTS, Options
from fastcore.patch._ranking import Shares, action_for, needs_no_action, rank_what_is_left, seconds_by_account

_MAX_LINES = 6  # of reasons for each entry, and of what is left
_MAX_DETAILS = 4
_SHORTEST = 0.05  # seconds. Less would print as 0.0
_SMALLEST_SHARE = 0.01  # of the time after the imports, for a line among what is left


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
        rows: a dict for each name, whether replaced or not: its ``part``, ``name``, ``calls``, ``seconds``,
            ``stock_calls`` by reason, ``notes``, and with a check its ``speedup``.
        left: what ran stock code or your own, with the most time first. Each dict has ``what``, ``seconds``, the
            seconds ``within`` it by class or line, and an ``action`` or None.
    """

    replaced: dict[str, int]
    fallbacks: dict[str, list[str]]
    differences: dict[str, float]
    beyond_rounding: list[str]
    warnings: list[str]
    seconds: dict[str, float]
    text: str
    rows: tuple[dict[str, Any], ...] = ()
    left: tuple[dict[str, Any], ...] = ()

    def __repr__(self) -> str:
        return self.text

    def to_json(self) -> str:
        """Write the report for another program to read.

        Returns:
            A JSON object with the attributes. An infinite difference is null.
        """
        return json.dumps(json.loads(json.dumps(asdict(self)), parse_constant=lambda _: None), indent=2)


def make_report(log: Log, shares: Shares, options: Options, verbose: bool) -> Report:
    listed = [entry for entry in log.entries.values() if entry.calls or entry.fallbacks or entry.is_left_alone]
    listed.sort(key=lambda entry: [*PARTS, "other"].index(entry.part))
    entries = [entry for entry in listed if entry.calls or entry.fallbacks]
    seconds, left = seconds_by_account(shares), rank_what_is_left(shares)
    own: Any = Counter()
    for activity, _, value in shares:
        own[activity[:2] if type(activity) is tuple else None] += value
    beyond_rounding = [entry.name for entry in entries if entry.difference.is_beyond_rounding]
    lines = _tables(listed, own, options, verbose)
    if options.checked_calls:
        lines.append(_verdict(entries, beyond_rounding))
    lines += [f"warning: {text}" for text in log.warnings]
    lines.append(f"time: {sum(seconds.values()):.1f} s{_times(seconds)}")
    lines += _ranking(left, sum(seconds.values()) - seconds.get("imports", 0) - seconds.get("checks", 0), verbose)
    return Report(
        {entry.name: entry.calls for entry in entries if entry.calls},
        {entry.name: [*entry.fallbacks, *entry.notes] for entry in entries if entry.fallbacks or entry.notes},
        {entry.name: entry.difference.relative for entry in entries if entry.comparisons},
        beyond_rounding,
        list(log.warnings),
        seconds,
        "\n".join(lines),
        tuple(_row(entry, own[entry.part, entry.name]) for entry in listed),
        tuple(left),
    )


def rank() -> str:
    return next(filter(None, map(os.environ.get, ("RANK", "LOCAL_RANK", "SLURM_PROCID"))), "0")


def text_at_exit(report: Report) -> str:
    """Of several ranks, the first prints its report, and another only one that needs attention."""
    if rank() == "0":
        return str(report)
    return f"rank {rank()}: {report}" if report.warnings or report.beyond_rounding else ""


def _row(entry: Entry, seconds: float) -> dict[str, Any]:
    return {
        "part": entry.part,
        "name": entry.name,
        "calls": entry.calls,
        "seconds": seconds,
        "stock_calls": entry.fallbacks,
        "notes": entry.notes,
        "speedup": entry.speedup,
    }


def _tables(entries: list[Entry], seconds: Any, options: Options, verbose: bool) -> list[str]:
    off = f" (switched off: {', '.join(sorted(options.disabled))})" if options.disabled else ""
    replaced, stock = [entry for entry in entries if entry.calls], [entry for entry in entries if not entry.calls]
    if replaced:
        lines = [f"fastcore replaced{off}:", *_table(replaced, seconds, verbose)]
    else:
        lines = [f"fastcore replaced nothing{off}" if stock else f"fastcore found nothing to replace{off}"]
    return [*lines, "not replaced:", *_table(stock, seconds, verbose)] if stock else lines


def _table(entries: list[Entry], seconds: Any, verbose: bool) -> list[str]:
    rows = []
    for entry in entries:
        time = f"{value:.1f} s" if (value := seconds[entry.part, entry.name]) >= _SHORTEST else ""
        calls = _calls(entry.calls) if entry.calls else "" if entry.fallbacks else "fastcore has no version of it"
        rows.append((entry.part, entry.name, calls, _speedup(entry), _check(entry), time))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = []
    for entry, (part, name, calls, speedup, check, time) in zip(entries, rows, strict=True):
        start = f"  {time:>{max(widths[5], 5)}}  {part:{widths[0]}}  "
        gain = f"{speedup:>{widths[3]}}  " if widths[3] else ""
        lines.append(f"{start}{name:{widths[1]}}  {calls:>{widths[2]}}  {gain}{check}".rstrip())
        lines += [f"{'':{len(start)}}  {reason}" for reason in _reasons(entry, verbose)]
    return lines


def _reasons(entry: Entry, verbose: bool) -> list[str]:
    """Where torch is as fast, the user has nothing to do, and is told so only if nothing else ran."""
    by_count = sorted(entry.fallbacks.items(), key=lambda item: -item[1])
    reasons = [*(f"stock code ran in {_calls(count)}: {reason}" for reason, count in by_count), *entry.notes]
    if not verbose:
        reasons = [text for text in reasons if not needs_no_action(text)] or reasons[: not entry.calls]
    reasons.sort(key=lambda text: not action_for(text))
    return _first([text + _advice(action_for(text)) for text in reasons], verbose)


def _ranking(left: list[dict[str, Any]], total: float, verbose: bool) -> list[str]:
    shortest = _SHORTEST if verbose else max(2 * _SHORTEST, _SMALLEST_SHARE * total)
    lines = [
        f"{item['seconds']:5.1f} s  {item['what']}{_times(item['within'], None if verbose else _MAX_DETAILS)}"
        + _advice(item["action"])
        for item in left
        if item["seconds"] >= shortest
    ]
    return ["left, by time:", *_first(lines, verbose, indent="  ")] if lines else []


def _first(lines: list[str], verbose: bool, indent: str = "") -> list[str]:
    if verbose or len(lines) <= _MAX_LINES:
        return lines
    return [*lines[: _MAX_LINES - 1], f"{indent}and {len(lines) - _MAX_LINES + 1} more, which --verbose lists"]


def _advice(action: str | None) -> str:
    return f" -> {action}" if action else ""


def _times(seconds: dict[str, float], count: int | None = None) -> str:
    times = [f"{name} {value:.1f}" for name, value in seconds.items() if value >= _SHORTEST]
    return f" ({', '.join(times[:count])})" if times else ""


def _calls(count: int) -> str:
    return f"{count} call{'s' * (count != 1)}"


def _speedup(entry: Entry) -> str:
    return f"{'' if all(entry.later_seconds) else 'cold '}{entry.speedup:.1f}x" if entry.speedup else ""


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
