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
