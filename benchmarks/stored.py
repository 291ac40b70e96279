"""The stored results: rows of times and other figures, each of which names its benchmark file and its run."""

import json
from pathlib import Path

VERSION = 2
FOLDER = Path(__file__).parent


def load(path):
    if not path.exists():
        return {"version": VERSION, "runs": {}, "rows": [], "figures": []}
    results = json.loads(path.read_text(encoding="utf-8"))
    if results["version"] != VERSION:
        raise ValueError(f"{path} has version {results['version']}, not {VERSION}; store the results in another file")
    return results


def merged(results, run, machine, measured, whole_files):
    """The results with those of a new run, whose rows replace the old ones whole, so that no row mixes two runs.

    `measured` has the new "rows" and "figures". All that `whole_files` or a deleted file stored before is dropped.
    """

    def key(row):
        return row["file"], row.get("group"), row["case"], row.get("device")

    def is_current(row):
        return row["file"] not in whole_files and (FOLDER / row["file"]).exists()

    tables = {}
    for name, new_rows in measured.items():
        rows = {key(row): row for row in results[name] if is_current(row)}
        rows |= {key(row): row | {"run": run} for row in new_rows}
        tables[name] = sorted(rows.values(), key=lambda row: (row["file"], row.get("device", "")))
    used = {row["run"] for rows in tables.values() for row in rows}
    runs = {name: setting for name, setting in (results["runs"] | {run: machine}).items() if name in used}
    return {"version": VERSION, "runs": runs, **tables}


def save(path, results):
    path.write_text(json.dumps(results, indent=1) + "\n", encoding="utf-8")
