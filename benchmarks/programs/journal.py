"""What a program of the suite leaves for its benchmark. Each makes one `Journal`, right after its imports."""

import argparse
import json
import time
from pathlib import Path


class Journal:
    def __init__(self) -> None:
        parser = argparse.ArgumentParser()
        parser.add_argument("data", type=Path)
        parser.add_argument("out", type=Path)
        parser.add_argument("--epochs", type=int, required=True)
        arguments = parser.parse_args()
        self.data, self.out, self.epochs = arguments.data, arguments.out, arguments.epochs
        self.losses: list[float] = []
        self.start = time.perf_counter()

    def files(self, pattern: str) -> list[str]:
        return sorted(map(str, self.data.glob(pattern)))

    def pairs(self, folder: str) -> list[dict[str, str]]:
        both = zip(self.files(f"{folder}/images/*"), self.files(f"{folder}/labels/*"), strict=True)
        return [{"image": image, "label": label} for image, label in both]

    def close(self, **scores: float) -> None:
        log = {"seconds": time.perf_counter() - self.start, "losses": self.losses, "scores": scores}
        (self.out / "log.json").write_text(json.dumps(log))
