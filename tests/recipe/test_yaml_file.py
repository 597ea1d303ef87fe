import pytest

from hf_fsdp2_trainer.recipe import yaml_file
from hf_fsdp2_trainer.runtime.errors import UserError

TEXT = "data:\n  system: Sois\xa0brève\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le"])
def test_a_recipe_in_any_unicode_encoding(encoding, tmp_path):
    (tmp_path / "r.yaml").write_text(TEXT, encoding)
    assert yaml_file.read(tmp_path / "r.yaml") == {"data": {"system": "Sois\xa0brève"}}


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (f"```yaml\n{TEXT}```\n", "line 1: this is a Markdown code fence"),
        (TEXT.replace(": ", ":\xa0"), "line 2: YAML takes no non-breaking space"),
        (TEXT.replace("  ", "\xa0\xa0"), "line 2: YAML takes no non-breaking space"),
    ],
)
def test_what_pasting_leaves_is_named(text, words, tmp_path):
    (tmp_path / "r.yaml").write_text(text, "utf-8")
    with pytest.raises(UserError, match=words):
        yaml_file.read(tmp_path / "r.yaml")


def nested(form):
    levels = (f"k{n}: &a{n} " + form.format(", ".join([f"*a{n - 1}"] * 9)) for n in range(1, 12))
    return "{k0: &a0 {x: 1}, " + ", ".join(levels) + "}"


@pytest.mark.parametrize(
    ("value", "words"),
    [
        (nested("[{}]"), "limit of 100,000 values"),
        (nested("{{<<: [{}]}}"), "limit of 100,000 values"),
        (f"[&a {'x' * 20_000}, {', '.join(['*a'] * 100)}]", "1 MiB of text"),
        ("&a [*a]", "limit of 32 levels, or has an alias to itself"),
        ("&a {path: *a}", "limit of 32 levels"),
        ("[" * 600 + "]" * 600, "limit of 32 levels"),
    ],
    ids=range(6),
)
def test_aliases_that_would_fill_the_memory_or_the_stack_are_refused(value, words, tmp_path):
    (tmp_path / "r.yaml").write_text(f"data:\n  train: {value}\n")
    with pytest.raises(UserError, match=words):
        yaml_file.read(tmp_path / "r.yaml")
    with pytest.raises(UserError, match=words):
        yaml_file.override({}, [f"data.train={value}"])


def test_plain_aliases_work_and_an_override_changes_one_place(tmp_path):
    (tmp_path / "r.yaml").write_text("data:\n  train: &a {path: x}\n  eval: *a\n  more: {<<: *a, name: n}\n")
    values = yaml_file.read(tmp_path / "r.yaml")
    yaml_file.override(values, ["data.eval.split=test"])
    assert list(values["data"].values()) == [{"path": "x"}, {"path": "x", "split": "test"}, {"path": "x", "name": "n"}]
