"""What the pages say about each other, and about the commands and keys."""

import dataclasses
import re
import shlex

import pytest

from hf_fsdp2_trainer import cli
from hf_fsdp2_trainer.recipe.marks import SECTIONS
from tests.docs.pages import ROOT, blocks

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)


def prose(page):
    return re.sub(r"^ *```.*?^ *```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)


def links(page):
    for target in re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose(page)):
        file, _, anchor = target.partition("#")
        yield (page.parent / file).resolve() if file else page, anchor


def anchors(page):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each_page
def test_its_links_lead_somewhere(page):
    broken = [(file, name) for file, name in links(page) if not file.exists() or (name and name not in anchors(file))]
    assert broken == []


@each_page
def test_its_commands_parse(page):
    for _, text in blocks(page):
        for line in re.findall(r"^hf-fsdp2 ([^>|\n]*)", text.replace("\\\n", ""), re.MULTILINE):
            _, rest = cli._parser().parse_known_args(shlex.split(line, comments=True))
            assert all(re.match(r"[\w.]+=", word) for word in rest), line


def test_the_readme_lists_every_page():
    assert set(PAGES[1:]) <= {file for file, _ in links(PAGES[0])}


@pytest.mark.parametrize("section", ["model", "data", "sharding"])
def test_every_key_is_in_its_table(section):
    table = (ROOT / "docs" / "recipes.md").read_text().split(f"### `{section}`")[1].split("###")[0]
    listed = {key for row in table.splitlines() if row.startswith("| `") for key in row.split("|")[1].split("`")[1::2]}
    assert listed == {field.name for field in dataclasses.fields(SECTIONS[section])}
