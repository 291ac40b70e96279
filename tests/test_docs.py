import re

import pytest

from tests.support import ROOT


@pytest.mark.parametrize("page", ["backends", "data", "losses", "optimizers"])
def test_the_examples_run(page):
    examples = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / f"{page}.md").read_text(encoding="utf-8"), re.DOTALL)
    assert examples
    for example in examples:
        exec(example, {})
