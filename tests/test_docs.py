"""The examples in the docs run, and the link targets exist."""

import re
import shutil
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def extract_examples(page):
    """Return the code blocks marked `python`. Those marked `py` are fragments."""
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


def contains_phrase(output, phrase):
    """Return True if `phrase` occurs in `output`, and neither of its ends is inside a word or a number."""
    start = r"(?<![\w.-])" if re.match(r"\d", phrase) else r"\b" if re.match(r"\w", phrase) else ""
    end = r"(?!\w|[.,]\d)" if re.search(r"\w$", phrase) else r"(?!\d)" if re.search(r"\d\.$", phrase) else ""
    return re.search(start + re.escape(phrase) + end, output) is not None


def test_a_phrase_does_not_match_part_of_a_token():
    assert contains_phrase("count: 0.\n", "0") and contains_phrase("optimal [1.]", "optimal [1.]")
    assert not any(contains_phrase(output, "0") for output in ("10", "01", "0.5", "1.0", "1e-0", "0,001"))
    assert not contains_phrase("infeasible", "feasible") and not contains_phrase("-1", "1")


@pytest.mark.parametrize("page", list(filter(extract_examples, PAGES)), ids=lambda page: page.name)
def test_examples_print_the_expected_output(page, tmp_path, monkeypatch, capsys):
    """A comment of the form `# prints: text` specifies expected output."""
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    for code in extract_examples(page):
        exec(compile(code, page.name, "exec"), namespace)
        printed = capsys.readouterr().out
        assert [text for text in re.findall(r"# prints: (.*)", code) if not contains_phrase(printed, text)] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    targets = re.findall(
        r"\]\((?!https?:)([^)#\s]+)[^)]*\)", re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.S)
    )
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text(encoding="utf-8")
    assert [page.name for page in PAGES[2:] if f"(docs/{page.name})" not in readme] == []
