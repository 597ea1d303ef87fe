import gzip
import json

import pytest
import zstandard
from hypothesis import given
from hypothesis import strategies as st

from hf_fsdp2_trainer.data.read import json_rows, text
from hf_fsdp2_trainer.data.read.columns import header_names
from hf_fsdp2_trainer.data.read.files import kind_of_file, read_file
from hf_fsdp2_trainer.data.types import BadRow
from hf_fsdp2_trainer.runtime.errors import UserError

ROWS = [{"prompt": "Où, 北京\u2028?", "completion": "007"}, {"prompt": 'a "b";\nc', "completion": "NA"}]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
ARRAY = json.dumps(ROWS, indent=2, ensure_ascii=False)


def table(separator=","):
    return f'prompt{separator}completion\n"Où, 北京\u2028?"{separator}007\n"a ""b"";\nc"{separator}NA\n'


def read(folder, name, content, encoding=None, columns=None):
    path = folder / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    known = header_names(columns or {})
    return list(read_file(path, kind_of_file(path), name=name, encoding=encoding, header_names=known))


def values(rows):
    return [row for _, row in rows]


@pytest.mark.parametrize(
    "save",
    [
        *(lambda t, e=e: t.encode(e) for e in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")),
        lambda t: t.replace("\n", "\r\n"),
        lambda t: t.replace("\n", "\r"),
        lambda t: f"\n \n{t}\n\n",
        lambda t: t.rstrip("\n"),
        lambda t: gzip.compress(t.encode("utf-16")),
    ],
)
@pytest.mark.parametrize(("name", "content"), [("a.jsonl", LINES), ("a.json", ARRAY), ("a.csv", table())])
def test_encodings_and_line_ends(name, content, save, tmp_path):
    assert values(read(tmp_path, name, save(content))) == ROWS


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", ARRAY),
        ("a.jsonl", json.dumps(ROWS)),
        ("a.JSON", LINES),
        ("a.json", json.dumps({"data": ROWS})),
        ("a.json", json.dumps({"data": ROWS}, indent=1)),
        ("a.json", "\n".join(json.dumps(row, indent=1) for row in ROWS)),
        ("a.json", ARRAY.replace("}\n]", "},\n]")),
        ("a.jsonl", LINES.replace("}\n", "},\n")),
        ("a.jsonl", LINES.replace("{", "\ufeff{")),
        ("a.csv", table(";")),
        ("a.csv", table("\t")),
        ("a.csv", table("|")),
        ("a.csv", table(", ")),
        ("a.tsv", table()),
        ("a.csv", "sep=;\n" + table(";")),
        ("a.csv", "Text\nExported,2024-01-01\n,\n" + table()),
        ("a.csv", "Questions, answers;\n" + table(";") + ";\n"),
        ("a.csv", table().replace("007\n", "007\n,\nprompt,completion\n")),
        ("a.csv", table().replace("completion\n", "completion,,\n").replace("007\n", "007,,\n")),
    ],
)
def test_other_layouts(name, content, tmp_path):
    assert values(read(tmp_path, name, content)) == ROWS


def test_a_header_is_found_by_the_users_columns(tmp_path):
    rows = read(
        tmp_path,
        "a.csv",
        "Report;2024\nFrage;Antwort\n1,5;2,5\n",
        columns={"prompt": "Frage", "completion": "Antwort"},
    )
    assert rows == [(3, {"Frage": "1,5", "Antwort": "2,5"})]


def test_a_word_in_the_data_is_not_a_header(tmp_path):
    assert len(read(tmp_path, "a.csv", "q,a\nx,y\ntext,z\nu,v\n")) == 3
    assert values(read(tmp_path, "a.csv", "Notes\ntext\nx; y\ntext\n")) == [
        {"text": "x; y"},
        {"text": "text"},
    ]


def test_rows_have_the_line_that_they_start_on(tmp_path):
    assert [line for line, _ in read(tmp_path, "a.json", ARRAY)] == [2, 6]
    assert [line for line, _ in read(tmp_path, "a.jsonl", "\n" + LINES.replace("}\n", "}\n\n"))] == [2, 4]
    assert [line for line, _ in read(tmp_path, "a.csv", "Title\n" + table() + "x,y\n")] == [3, 4, 6]


@pytest.mark.parametrize(
    ("name", "content", "line", "words"),
    [
        ("a.jsonl", '{"text": "a\n' + LINES, 1, "not valid JSON"),
        ("a.jsonl", "{'text': 'a'}\n" + LINES, 1, "double quotes"),
        ("a.jsonl", LINES + '{"text": "a", "text": "b"}', 3, "twice"),
        ("a.jsonl", LINES + '{"a":' * 100_000, 3, "nested deeper"),
        ("a.jsonl", LINES + '{"text": ' + "9" * 9000 + "}", 3, "digits"),
        ("a.jsonl", LINES.encode() + '{"text": "é"}'.encode("cp1252"), 3, "encoding: cp1252"),
        ("a.csv", table() + "a,b,c\n", 5, "the header has 2 columns, but the row has 3"),
        ("a.csv", table() + "Total\n", 5, "the row has 1"),
        ("a.csv", table() + '"Hi" she said,b\n', 5, "quotes"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_a_bad_row_does_not_spoil_the_others(name, content, line, words, tmp_path):
    rows = dict(read(tmp_path, name, content))
    bad = rows.pop(line)
    assert isinstance(bad, BadRow) and words in str(bad)
    assert list(rows.values()) == ROWS


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.json", ARRAY[:-1], 'ends before the closing "]"'),
        ("a.json", ARRAY.replace('"NA"', "NA"), "a.json, line 8: this is not valid JSON"),
        ("a.json", ARRAY.replace("},", "}"), "a.json, line 6"),
        ("a.json", "[" * 100_000, "nested deeper"),
        ("a.csv", 'prompt,completion\n"a,b\nc,d\n', "a.csv, line 2: a quote opens"),
        ("a.csv", "text,Text\na,b\n", 'two columns are named "text"'),
        ("a.csv", "```csv\ntext\na\n```\n", "Markdown code fence"),
        ("a.csv", b"PK\x03\x04...", "Excel"),
        ("a.jsonl", "version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("a.jsonl.gz", gzip.compress(LINES.encode())[:-9], "can't be read"),
        ("a.jsonl.zst", zstandard.compress(LINES.encode())[:-9], "ends too soon"),
        ("a.parquet", "not one", "not a whole Parquet file"),
        ("a.arrow", "not one", "not a whole Arrow file"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_a_file_that_cannot_be_read(name, content, words, tmp_path):
    with pytest.raises(UserError) as caught:
        read(tmp_path, name, content)
    assert str(caught.value).startswith(name) and words in str(caught.value)


def test_another_encoding_can_be_named(tmp_path):
    assert values(read(tmp_path, "a.csv", "text\né€\n".encode("cp1252"), "cp1252")) == [{"text": "é€"}]


def test_a_row_over_the_limit(tmp_path, monkeypatch):
    for module in (text, json_rows):
        monkeypatch.setattr(module, "MAX_ROW_CHARACTERS", 100)
    monkeypatch.setattr(json_rows, "_BLOCK", 64)
    long = json.dumps({"text": "a" * 500})
    rows = values(read(tmp_path, "a.jsonl", f"{LINES}{long}\n{LINES}"))
    assert "longer than the limit" in str(rows.pop(2)) and rows == ROWS * 2
    with pytest.raises(UserError, match="line 2: the row is longer"):
        read(tmp_path, "a.json", f"[\n{long}]")


@given(
    st.lists(
        st.dictionaries(st.text(), st.text() | st.integers() | st.none() | st.booleans(), max_size=3),
        max_size=6,
    ),
    st.sampled_from([None, 0, 2]),
    st.integers(1, 40),
)
def test_an_array_reads_the_same_wherever_its_blocks_end(tmp_path_factory, rows, indent, block):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_rows, "_BLOCK", block)
        assert values(read(tmp_path_factory.getbasetemp(), "a.json", json.dumps(rows, indent=indent))) == rows
