"""The manual, against the product."""

import re
import runpy

import pytest

import byways
import tutorial
from launchers.sites import Site
from support import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
# .ci/run installs a wheel, and tests/launchers/test_ssh_jobs.py has the machines.
ELSEWHERE = "Install", "Move to several machines"


@pytest.mark.slow
@pytest.mark.parametrize(
    "title", [t for t, blocks in tutorial.SECTIONS.items() if blocks and t not in ELSEWHERE]
)
def test_the_tutorial(title, tmp_path):
    site = Site(tmp_path, state_dir=str(tmp_path / "state"))
    try:
        tutorial.follow(site, title)
    finally:
        site.cancel_all()


def test_the_commands_page_is_what_the_parsers_say():
    page = runpy.run_path(str(ROOT / "tools/write_commands_page.py"))["page"]()
    assert page == (ROOT / "docs/commands.md").read_text(), "run tools/write_commands_page.py"


def test_the_python_page_has_every_public_name():
    page = (ROOT / "docs/python.md").read_text()
    assert set(re.findall(r"(?m)^\| `byways\.(\w+)", page)) == set(byways.__all__)


def test_the_promises_name_tests_that_exist():
    named = re.findall(r"`(\S+\.py)::(\w+)`", (ROOT / "docs/reliability.md").read_text())
    assert len(named) > 10
    assert not [
        name for path, name in named if f"def {name}(" not in (ROOT / "tests" / path).read_text()
    ]


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", re.sub(r"(?s)```.*?```", "", page.read_text()))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_leads_somewhere_and_the_readme_to_every_page():
    broken, from_readme = [], set()
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
            target = (page.parent / path).resolve() if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
            if page == PAGES[0]:
                from_readme.add(target.name)
    assert not broken
    assert from_readme >= {page.name for page in PAGES[1:]}
