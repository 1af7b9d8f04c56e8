"""Links, anchors and the names of files lead somewhere, and the README leads to every page."""

import re

import pytest
from doc_blocks import PAGES, ROOT, prose_of


def links_of(page):
    """The file and anchor of each relative link or image. The anchor is empty if the link has none."""
    links = []
    for target in re.findall(r"\]\(([^)]*)\)", prose_of(page)):
        if "://" not in target:
            file, _, anchor = target.partition("#")
            path = PAGES[page].parent / file if file else PAGES[page]
            links.append((path.resolve(), anchor))
    return links


def anchors_of(path):
    """The anchors that GitHub makes from a page's headings."""
    headings = re.findall(r"^#+ (.*)", prose_of(path.relative_to(ROOT.resolve()).as_posix()), re.M)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES)
def test_every_link_leads_to_a_file_and_to_one_heading(page):
    for path, anchor in links_of(page):
        assert path.exists(), f"{page} links to {path}"
        if anchor:
            assert anchors_of(path).count(anchor) == 1, f"{page} links to {path}#{anchor}"


def test_the_readme_links_to_every_page():
    linked = {path for path, _ in links_of("README.md")}
    assert [page for page, path in PAGES.items() if path.resolve() not in linked] == ["README.md"]


def test_source_files_named_within_sentences_exist():
    """A name is relative to the repository or to the package."""
    names = {name for page in PAGES for name in re.findall(r"`([\w/]+/\w+\.(?:py|c|h))`", prose_of(page))}
    assert names
    folders = [ROOT, ROOT / "src/hangless"]
    assert [name for name in names if not any((folder / name).is_file() for folder in folders)] == []
