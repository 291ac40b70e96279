"""Writes the table in docs/benchmarks.md, the README's figures and its chart from results/current.json."""

import json
import re
import statistics
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parent.parent
RESULTS = ROOT / "benchmarks" / "results" / "current.json"

SUITE, WHOLE_PROCESS = "Programs", ", whole process"  # a group, and how the names of half its rows end
FIRST_GROUPS = (SUITE, "The whole job")

# One usual case of each op, and how the README names it. A case that has no stored row is left out.
HEADLINES = {
    "Whole job": "A whole job: caching, 40 steps, validation and export",
    "UNet 2x1x96^3, 14 classes": "A UNet, forward and backward, 2x1x96^3, 14 classes",
    "Load, window, crop, reorient and respace a 458x379x84 CT": "Reading and preprocessing a CT",
    "Hausdorff 95%, 14x244x193x167 one-hot": "Hausdorff distance, 14 classes of a CT",
    "Dice+BCE 2x3x96^3": "Dice+BCE loss and gradient, 2x3x96^3",
    "DiceCE 2x14x96^3": "Softmax DiceCE and gradient, 2x14x96^3",
    "Metric 2x14x96^3 softmax": "Dice metric from logits, 2x14x96^3",
    "Adam DenseNet121": "Adam and cosine schedule, DenseNet121",
    "Patches: 2x4 of 96^3 from 160x160x128": "Augmenting 8 patches of 96^3",
    "Convert 1M, tensor": "Converting a million boxes",
    "IoU 2000^2, 2D": "IoU of 2000x2000 boxes",
    "NMS 2000, 2D": "NMS of 2000 boxes",
    "UNet step, outside the model": "A training step, outside the model",
    "UNet step": "A whole training step",
}


class Row(NamedTuple):
    file: str
    group: str
    case: str
    device: str
    contenders: dict
    run: str

    @property
    def peers(self):
        """The stock default comes first. A variant of fastcore is no peer."""
        return [name for name in self.contenders if name != "floor" and not name.startswith("fastcore")]

    @property
    def best(self):
        return min(self.peers, key=self.ms)

    def ms(self, name):
        return self.contenders[name]["ms"]

    def ratio(self, name):
        return self.ms(name) / self.ms("fastcore")


def number(value, digits=3):
    return f"{value:.0f}" if value >= 10 ** (digits - 1) else f"{value:#.{digits}g}".rstrip(".")


def pretty(text):
    return re.sub(r"(?<=\d)x(?=\d)", "\u00d7", text).replace("^3", "³").replace("^2", "²")


def duration(ms):
    return f"{number(ms / 1000)} s" if ms >= 1000 else f"{number(ms)} ms"


def times(ratio):
    return number(ratio, 3 if 1 <= ratio < 1.2 else 2) + "\u00d7"


def markdown(head, lines):
    return "".join(f"| {' | '.join(cells)} |\n" for cells in (head, ["---"] * len(head), *lines))


def table(rows, run_numbers):
    lines, group = [], None
    for row in rows:
        if group != (row.group, row.device):
            group = row.group, row.device
            lines.append([f"**{row.group}{', CUDA' * (row.device == 'cuda')}**", *[""] * 6])
        stock, best = (f"{name} {number(row.ms(name))} ({times(row.ratio(name))})" for name in (row.peers[0], row.best))
        peaks = [row.contenders[name].get("peak_mb") for name in ("fastcore", row.peers[0], row.best)]
        floor = number(row.ms("floor")) if "floor" in row.contenders else ""
        memory = "" if None in peaks else " / ".join(f"{peak:.0f}" for peak in peaks)
        best = f"**{best}**" if row.ratio(row.best) < 0.98 else best
        lines.append([pretty(row.case), number(row.ms("fastcore")), stock, best, floor, memory, run_numbers[row.run]])
    return markdown(["Case", "fastcore", "Stock default", "Best-tuned peer", "Floor", "Peak MB", "Run"], lines)


def figures(rows, run_numbers):
    names = list({name: None for row in rows for name in row["contenders"]})

    def line(row):
        values = (f"{round(row['contenders'][n], 1) + 0:.1f}" if n in row["contenders"] else "" for n in names)
        return [pretty(row["case"]), *values, run_numbers[row["run"]]]

    return markdown(["", *names, "Run"], map(line, rows))


def runs(machines, run_numbers):
    def line(run, machine):
        packages = ", ".join(f"{name} {version}" for name, version in machine["packages"].items())
        gpu = f" and one {machine['gpu']}" if machine["gpu"] else ", with no GPU"
        cores = f"{machine['threads']} otherwise idle cores of an {machine['cpu']} ({machine['instruction_set']})"
        return [run_numbers[run], run[:10], cores + gpu, f"Python {machine['python']}, {packages}"]

    return markdown(["Run", "Date", "Machine", "Software"], (line(*each) for each in machines.items()))


def programs(rows):
    """Each program's row after the imports, and that of its whole process. The largest gain comes first."""
    by_case = {row.case: row for row in rows if row.group == SUITE}
    pairs = [(row, by_case[case + WHOLE_PROCESS]) for case, row in by_case.items() if case + WHOLE_PROCESS in by_case]
    return sorted(pairs, key=lambda pair: -pair[0].ratio("stock"))


def summary(rows):
    if not programs(rows):
        return ""
    after, whole = ([row.ratio("stock") for row in side] for side in zip(*programs(rows), strict=True))
    return (
        f"On a CPU, {len(after)} unedited programs of the kinds that users publish run "
        f"**{times(statistics.geometric_mean(after))} as fast** after their imports (the geometric mean; from "
        f"{times(min(after))} to {times(max(after))}). Each takes about half a minute without fastcore, so with the "
        f"imports the gain is {times(statistics.geometric_mean(whole))}.\n"
    )


def headlines(rows):
    """The whole job is one tuned program, so the README has the suite in its place."""
    chosen = {row.case: row for row in rows if row.device == "cpu" and row.group not in FIRST_GROUPS}
    return [(pretty(name), chosen[case]) for case, name in HEADLINES.items() if case in chosen]


def headline_table(rows):
    lines = (
        [name, duration(row.ms("fastcore")), *(f"{times(row.ratio(n))} ({n})" for n in (row.peers[0], row.best))]
        for name, row in headlines(rows)
    )
    return markdown(["", "fastcore", "Speed-up over stock", "Over the best-tuned peer"], lines)


def pages(results):
    """The text that belongs between each page's markers."""
    rows = sorted((Row(**row) for row in results["rows"]), key=lambda row: [*FIRST_GROUPS, row.group].index(row.group))
    run_numbers = {run: str(place) for place, run in enumerate(results["runs"], 1)}
    return {
        "README.md": {"summary": summary(rows), "headlines": headline_table(rows)},
        "docs/benchmarks.md": {
            "table": f"{runs(results['runs'], run_numbers)}\n{table(rows, run_numbers)}",
            "figures": figures(results["figures"], run_numbers),
        },
    }


def filled(text, parts):
    for name, part in parts.items():
        start = text.index(marker := f"<!-- {name}: written by make bench -->\n") + len(marker)
        text = f"{text[:start]}\n{part}\n{text[text.index('<!-- end -->', start) :]}"
    return text


def chart(results, path):
    import matplotlib
    from matplotlib.figure import Figure

    after, whole = zip(*programs([Row(**row) for row in results["rows"]]), strict=True)
    bars = {"after the imports": (after, -0.2, "#1f6fb2"), "whole process": (whole, 0.2, "#e69f00")}
    axes = Figure(figsize=(8.5, 0.8 + 0.42 * len(after)), layout="constrained").subplots()
    for label, (rows, shift, colour) in bars.items():
        ratios = [row.ratio("stock") for row in rows]
        drawn = axes.barh([place + shift for place in range(len(rows))], ratios, 0.38, label=label, color=colour)
        axes.bar_label(drawn, map(times, ratios), padding=3, fontsize=9)
    axes.axvline(1, color="white", linewidth=1)
    axes.xaxis.set_major_formatter(lambda value, _: f"{value:g}\u00d7")
    axes.set_yticks(range(len(after)), [row.case for row in after])
    axes.invert_yaxis()
    machines = {"{threads} CPU cores ({instruction_set})".format(**results["runs"][row.run]) for row in after}
    axes.set_xlabel(f"Speed under fastcore run, as a multiple of stock's, on {' or '.join(sorted(machines))}")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="lower right", frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "fastcore"}):
        axes.figure.savefig(path, metadata={"Date": None, "Creator": None})


def main():
    results = json.loads(RESULTS.read_text(encoding="utf-8"))
    for page, parts in pages(results).items():
        (ROOT / page).write_text(filled((ROOT / page).read_text(encoding="utf-8"), parts), encoding="utf-8")
    chart(results, ROOT / "docs" / "speed.svg")


if __name__ == "__main__":
    main()
