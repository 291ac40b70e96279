import json
import re

import pytest

from benchmarks import report
from tests.support import ROOT

PAGES = {
    page.relative_to(ROOT).as_posix(): page.read_text(encoding="utf-8")
    for page in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
}
EXAMPLES = {
    f"{name}-{index}": code
    for name, text in PAGES.items()
    for index, code in enumerate(re.findall(r"```python\n(.*?)```", text, re.DOTALL))
}


@pytest.mark.parametrize("example", EXAMPLES)
def test_the_examples_run(example, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "example"}
    exec(EXAMPLES[example], names)
    assert "fastcore" in EXAMPLES[example]
    assert not list(tmp_path.iterdir()), "an example should leave no files behind"


def test_the_readme_swaps_each_import_for_a_subclass():
    lines = re.search(r"```diff\n(.*?)```", PAGES["README.md"], re.DOTALL)[1].splitlines()
    before, after = {}, {}
    for line in lines:
        exec(line[1:], {}, before if line[0] == "-" else after)
    assert before.keys() == after.keys()
    assert all(issubclass(after[name], before[name]) and after[name] is not before[name] for name in before)


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", PAGES[page], flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = (ROOT / page).parent / path if path else ROOT / page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in headings], path


def test_the_readme_lists_every_page():
    assert [page for page in PAGES if page != "README.md" and f"]({page})" not in PAGES["README.md"]] == []


def test_the_figures_are_those_of_the_stored_run():
    for page, parts in report.pages(json.loads(report.RESULTS.read_text(encoding="utf-8"))).items():
        assert report.filled(PAGES[page], parts) == PAGES[page], "run python -m benchmarks.report"
