"""What import-linter can't say."""

import ast
from collections import Counter
from pathlib import Path

import hf_fsdp2_trainer

FILES = sorted(Path(hf_fsdp2_trainer.__file__).parent.rglob("*.py"))


def repeated(names):
    return {name for name, count in Counter(names).items() if count > 1}


def test_no_two_modules_or_classes_share_a_name():
    assert repeated(path.stem for path in FILES) == {"__init__", "train", "check"}  # each pair is one command
    trees = [ast.parse(path.read_text()) for path in FILES]
    assert not repeated(node.name.lstrip("_") for tree in trees for node in tree.body if isinstance(node, ast.ClassDef))


def test_the_architecture_page_names_files_that_exist():
    root = Path(hf_fsdp2_trainer.__file__).parent
    page = (Path(__file__).parents[1] / "docs" / "architecture.md").read_text()
    named = {word for word in page.split("`")[1::2] if word.endswith((".py", "/"))}
    assert len(named) > 30
    assert [name for name in named if not (root / name).exists() and not (root.parent / name).exists()] == []
