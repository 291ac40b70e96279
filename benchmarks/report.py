"""Writes the table in docs/benchmarks.md, the README's headlines and their chart from results/current.json."""

import json
import re
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parent.parent
RESULTS = ROOT / "benchmarks" / "results" / "current.json"

FIRST_GROUP = "The whole job"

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


def headlines(rows):
    chosen = {row.case: row for row in rows if row.device == "cpu"}
    return [(pretty(name), chosen[case]) for case, name in HEADLINES.items() if case in chosen]


def headline_table(rows):
    lines = (
        [name, duration(row.ms("fastcore")), *(f"{times(row.ratio(n))} ({n})" for n in (row.peers[0], row.best))]
        for name, row in headlines(rows)
    )
    return markdown(["", "fastcore", "Speed-up over stock", "Over the best-tuned peer"], lines)


def pages(results):
    """The text that belongs between each page's markers."""
    rows = sorted((Row(**row) for row in results["rows"]), key=lambda row: row.group != FIRST_GROUP)
    run_numbers = {run: str(place) for place, run in enumerate(results["runs"], 1)}
    return {
        "README.md": {"headlines": headline_table(rows)},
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

    names, rows = zip(*headlines([Row(**row) for row in results["rows"]]), strict=True)
    bars = {
        "over the stock default": ([row.ratio(row.peers[0]) for row in rows], -0.2, "#1f6fb2"),
        "over the best-tuned peer": ([row.ratio(row.best) for row in rows], 0.2, "#e69f00"),
    }
    axes = Figure(figsize=(8.5, 0.8 + 0.42 * len(rows)), layout="constrained").subplots()
    for label, (ratios, shift, colour) in bars.items():
        places = [place + shift for place in range(len(rows))]
        drawn = axes.barh(places, [ratio - 1 for ratio in ratios], 0.38, left=1, label=label, color=colour)
        axes.bar_label(drawn, map(times, ratios), padding=3, fontsize=9)
    axes.set_xscale("log")
    axes.set_xlim(right=2 * axes.get_xlim()[1])
    axes.xaxis.set_major_formatter(lambda value, _: f"{value:g}\u00d7")
    axes.set_yticks(range(len(rows)), names)
    axes.invert_yaxis()
    cores = " or ".join(map(str, sorted({results["runs"][row.run]["threads"] for row in rows})))
    axes.set_xlabel(f"fastcore's speed-up on {cores} CPU cores (log scale)")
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
