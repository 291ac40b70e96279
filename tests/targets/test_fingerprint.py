"""A fingerprint changes with all code that its root can reach, and with nothing else."""

import pytest

from fastcore._targets.fingerprint import Source

LIBRARY = {
    "__init__.py": '__version__ = "1.0"\nfrom . import tools\n',
    "tools/__init__.py": "from .scaling import *\nfrom .scaling import halve as shrink\n",
    "tools/scaling.py": """
FACTOR = 2
TABLE = {}
TABLE["a"] = 10
def halve(x): return x / FACTOR
def look_up(key): return TABLE[key]
def late(x): return x + 7
def by_path(x): return x + 8
def unused(x): return x + 9
""",
    "base.py": """
class Base:
    limit = 4
    def __init__(self): self.offset = 1
    def __repr__(self): return "a base"
    def prepare(self, x): return x - self.offset
    def by_text(self, x): return x - 5
    def backward(self, x): return x - 6
    def report(self): return "unrelated"
""",
    "loss.py": '''
import library
from math import floor
from library import __version__
from library.base import Base
from .tools import look_up, shrink

class Loss(Base):
    """A loss."""
    def forward(self, x: int, weight=1) -> float:
        from library.tools.scaling import late
        total = shrink(self.prepare(x))  # the first term
        print(f"{total:>3} in {__version__}")
        return floor(total) + look_up("a") + late(x) + library.tools.by_path(x) + getattr(self, "by_text")(x)
''',
}


def fingerprint(folder, root, old="", new=""):
    assert not old or sum(text.count(old) for text in LIBRARY.values()) == 1
    for name, text in LIBRARY.items():
        (path := folder / "library" / name).parent.mkdir(exist_ok=True)
        path.write_text(text.replace(old, new))
    return Source(folder / "library").fingerprint(f"library.loss:{root}")[0]


@pytest.mark.parametrize("root", ["Loss", "Loss.forward"])
@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("floor(total) +", "floor(total) -"),
        ("weight=1", "weight=1.0"),
        ("weight=1", "weight=1, *, extra=0"),
        ("x / FACTOR", "x // FACTOR"),
        ("FACTOR = 2", "FACTOR = 3"),
        ('"a"] = 10', '"a"] = 11'),
        ("x + 7", "x + 70"),
        ("x + 8", "x + 80"),
        ("x - 5", "x - 50"),
        ("x - 6", "x - 60"),
        ("limit = 4", "limit = 5"),
        ("self.offset = 1", "self.offset = 2"),
        ("x - self.offset", "x + self.offset"),
        ("def prepare", "def get_ready"),
        ("halve as shrink", "unused as shrink"),
        ("from math import", "from numpy import"),
        ('"""A loss."""', "def prepare(self, x): return x"),
        ("    def forward", "    @staticmethod\n    def forward"),
        ("Loss(Base)", "Loss"),
    ],
)
def test_a_change_to_reachable_code_counts(tmp_path, root, old, new):
    assert fingerprint(tmp_path, root, old, new) != fingerprint(tmp_path, root)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("# the first term", ""),
        ('"""A loss."""', '"""Another text."""'),
        ("shrink(self.prepare(x))", "shrink(\n            self.prepare((x)),\n        )"),
        ('look_up("a")', "look_up('a')"),
        ("x: int, weight=1) -> float", "x: float, weight: int = 1)"),
        ("limit = 4", "limit: int = 4\n    offset: int"),
        ('"1.0"', '"2.0"'),
        ("x + 9", "x + 90"),
        ('"a base"', '"the base"'),
        ('"unrelated"', '"other"'),
    ],
)
def test_layout_text_and_other_code_do_not_count(tmp_path, old, new):
    assert fingerprint(tmp_path, "Loss.forward", old, new) == fingerprint(tmp_path, "Loss.forward")


def test_a_class_stands_for_all_its_methods(tmp_path):
    assert fingerprint(tmp_path, "Loss", '"unrelated"', '"other"') != fingerprint(tmp_path, "Loss")
