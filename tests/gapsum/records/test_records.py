"""Formats, compression, encodings and bad records."""

import bz2
import csv
import gzip
import io
import json
import lzma
import re
import sys
import tracemalloc

import pyarrow
import pyarrow.parquet
import pytest
import zstandard
from hypothesis import given, settings
from hypothesis import strategies as st
from prose import documents

from gapsum.records import (
    MAX_RECORD_BYTES,
    Document,
    Record,
    Rejected,
    compression,
    read_documents,
    read_lines,
    read_records,
    record_text,
)
from gapsum.runtime.errors import GapsumError

TEXTS = ["Café crème, s'il vous plaît.", '"Yes," he said; twice.\nThen {he} left] \\', "Plain words."]
COMPRESSORS = {"gz": gzip.compress, "zst": zstandard.compress, "bz2": bz2.compress, "xz": lzma.compress}


def as_jsonl(texts, key="text"):
    return "".join(json.dumps({"id": i, key: text}, ensure_ascii=False) + "\n" for i, text in enumerate(texts))


def as_array(texts, key="text"):
    return json.dumps([{"id": i, key: text} for i, text in enumerate(texts)], indent=1, ensure_ascii=False)


def as_csv(texts, key="text", delimiter=","):
    out = io.StringIO()
    csv.writer(out, delimiter=delimiter, lineterminator="\n").writerows([("id", key), *enumerate(texts)])
    return out.getvalue()


WRITERS = {"jsonl": as_jsonl, "json": as_array, "csv": as_csv, "tsv": lambda *given: as_csv(*given, delimiter="\t")}


@pytest.fixture
def write(tmp_path):
    def write(name, content):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return str(tmp_path / name)

    return write


def texts(path, text_field=None):
    return [item.text for item in read_documents(path, text_field)]


def split(path):
    items = list(read_documents(path))
    return [it.text for it in items if isinstance(it, Document)], [it for it in items if isinstance(it, Rejected)]


def as_parquet(columns, **options):
    out = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.table(columns), out, **options)
    return out.getvalue()


SAVED_AS = {
    "clean": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "blank lines": lambda text: f"\n \n{text}\n\n".encode(),
    "no last line end": lambda text: text.rstrip().encode(),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-be": lambda text: f"\ufeff{text}".encode("utf-16-be"),
}


@pytest.mark.parametrize("saved", SAVED_AS)
@pytest.mark.parametrize("suffix", WRITERS)
def test_files_read_alike_however_they_were_saved(write, suffix, saved):
    assert texts(write(f"a.{suffix}", SAVED_AS[saved](WRITERS[suffix](TEXTS, " Text ")))) == TEXTS


@pytest.mark.parametrize("saved", SAVED_AS)
def test_a_small_text_file_is_one_document(write, saved):
    assert texts(write("a.txt", SAVED_AS[saved]("\n\n".join(TEXTS) + "\n"))) == ["\n\n".join(TEXTS)]


@pytest.mark.parametrize("suffix", WRITERS)
def test_any_text_survives_any_chunk_boundary(write, monkeypatch, suffix):
    alphabet = st.sampled_from([*'ab "\\,;\n{}[]é中\u2028\x85😀'])

    @settings(max_examples=40, deadline=None, database=None, derandomize=True)
    @given(st.lists(st.text(alphabet).map("x{}".format), min_size=1), st.integers(1, 9), st.sampled_from([8, 16]))
    def check(expected, chunk, bits):
        monkeypatch.setattr(compression, "_CHUNK_BYTES", chunk)
        content = WRITERS[suffix](expected).replace("\n", "\r\n").encode(f"utf-{bits}")
        assert texts(write(f"a.{suffix}", content)) == expected

    check()


@pytest.mark.parametrize(("suffix", "lines"), [("jsonl", [1, 2, 3]), ("json", [2, 6, 10]), ("csv", [2, 3, 5])])
def test_records_know_their_first_line(write, suffix, lines):
    path = write(f"a.{suffix}", WRITERS[suffix](TEXTS))
    assert [(record.file, record.line) for record in read_records(path)] == [(path, line) for line in lines]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.json", as_jsonl(TEXTS)),
        ("a.txt", as_jsonl(TEXTS)),
        ("a.jsonl", as_array(TEXTS)),
        ("a.json", json.dumps(TEXTS)),
        ("a.json", "[\n" + ",\n".join(as_jsonl(TEXTS).splitlines()) + "\n]"),
        ("a.json", "\n".join(json.dumps({"text": text, "meta": {"a": [1]}}, indent=2) for text in TEXTS)),
        ("a.jsonl", "".join("\ufeff" + as_jsonl([text]) for text in TEXTS)),
        ("a.txt", as_csv(TEXTS, delimiter="\t")),
        ("a.csv", as_csv(TEXTS, delimiter=";")),
        ("a.csv", "sep=^\n" + as_csv(TEXTS, delimiter="^")),
        ("a.csv", "Export of May, all desks, final\n\n" + as_csv(TEXTS)),
        ("a.csv", "Export,\n,\n" + as_csv(TEXTS) + ",\n"),
        ("a.csv", as_csv(TEXTS[:1]) + "\ufeff" + as_csv(TEXTS[1:])),
        ("a.csv", "Source,,Labels,\n" + re.sub(r"(?m)^(id|\d),", r"\1,b,c,", as_csv(TEXTS))),
        ("data000.gz", gzip.compress(as_jsonl(TEXTS).encode())),
        ("a.jsonl", gzip.compress(as_jsonl(TEXTS).encode())),
        ("a.json.gz", as_jsonl(TEXTS)),
        ("a.bin", as_parquet({"Id": [1, 2, 3], "TEXT": TEXTS}, row_group_size=2)),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 12 else "",
)
def test_content_decides_how_a_file_is_read(write, name, content):
    assert texts(write(name, content)) == TEXTS


@pytest.mark.parametrize("content", [as_jsonl(TEXTS).encode(), gzip.compress(as_csv(TEXTS).encode())], ids="ab")
def test_standard_input(monkeypatch, content):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(content)))
    assert texts("-") == TEXTS


@pytest.mark.parametrize("kind", COMPRESSORS)
def test_joined_archives_are_read_whole_and_cut_ones_are_named(write, kind):
    expected = documents(60)
    first, second = (COMPRESSORS[kind](as_jsonl(part).encode()) for part in (expected[:30], expected[30:]))
    assert texts(write(f"a.jsonl.{kind}", first + second)) == expected
    for end in (0, 1, 12, len(first) - 1, len(first) + 20, -1):
        with pytest.raises(GapsumError, match=rf"cut\.jsonl\.{kind} is cut off"):
            texts(write(f"cut.jsonl.{kind}", (first + second)[:end]))


def test_a_text_may_open_with_the_letters_of_bzip2(write):
    assert texts(write("a.txt", b"BZh9 is a postcode.")) == ["BZh9 is a postcode."]


def test_zstd_may_open_with_a_skippable_frame(write):
    content = b"\x50\x2a\x4d\x18\x02\0\0\0ab" + zstandard.compress(as_jsonl(TEXTS).encode())
    assert texts(write("a.jsonl.zst", content)) == TEXTS


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.gz", gzip.compress(as_jsonl(TEXTS).encode())[:-8] + bytes(8), r"a\.gz is damaged"),
        ("a.parquet", as_parquet({"text": TEXTS})[:-9], r"a\.parquet is cut off"),
        ("a.parquet", b"", r"a\.parquet is cut off"),
        ("a.json", as_array(TEXTS)[:-2], r"a\.json is cut off"),
        ("a.json", as_array(TEXTS)[:-12], r"a\.json is cut off.*line 10"),
        ("a.json", as_array(TEXTS) + "\n" + as_array(TEXTS), "line 15: there is more after"),
        ("a.json", '[\n{"text": "a"b"},\n{"text": "c"}]', "line 2: a JSON string is still open"),
        ("a.json", 2 * '{"data": [{"text": "a"}]}\n', r"jq -c '\.data\[\]'"),
        ("a.jsonl", as_jsonl(TEXTS).encode("utf-16")[:-1], r"a\.jsonl, line 3: .* UTF-16LE.* is cut off"),
        ("a.csv", as_csv(TEXTS).encode("cp1252"), "line 2: the text is not valid UTF-8"),
        ("a.jsonl", as_jsonl(TEXTS).encode("cp1252"), "line 1: the text is not valid UTF-8"),
        ("a.jsonl", as_jsonl(TEXTS, "prose"), r"no column 'text' \(found: 'id', 'prose'\).*--text-field"),
        ("a.csv", as_csv(["Привет, мир"]).encode("cp1251"), "line 2: the text is not valid UTF-8"),
        ("a.csv", as_csv(TEXTS).encode("mac-roman"), "line 2: the text is not valid UTF-8"),
        ("a.csv", 'id,text\n1,"One.\nTwo.\n', "line 2: a quote in this row"),
        ("a.csv", "id,text\n1,a,b\n2,c,d\n", "line 2: the header has 2 cells and this row 3"),
        ("a.jsonl", '{"text": 2.5}', "'text' is a number, where text is needed"),
        ("a.csv", "text,Text\na,b\n", "two columns are named 'text'"),
        ("a.csv", "kind,prose\narticle,One.\narticle,Two.\n", "found: 'kind', 'prose'"),
        ("a.txt", "Café.\n".encode() + b"Bad \xe9.\n", "line 2: the text is not valid UTF-8"),
        ("a.txt", bytes(range(256)) * 4, "is not text"),
        ("a.csv", b"PK\x03\x04" + bytes(30), "zip archive"),
        ("a.json.gz", "version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 12 else "",
)
def test_what_cannot_be_read_gets_a_message(write, name, content, message):
    with pytest.raises(GapsumError, match=message):
        list(read_documents(write(name, content)))


@pytest.mark.parametrize(
    "bad",
    [
        b'{"text": "cut',
        b"[1, 2]",
        b'"a string"',
        b'{"text": null}',
        b'{"text": 7}',
        b'{"text": ["a", 1]}',
        b'{"text": "\xff"}',
        b'{"other": "a"}',
        pytest.param(b'{"text": ' + b"[" * 5000, id="deep"),
    ],
)
@pytest.mark.parametrize("position", [0, 50])
def test_one_bad_record_in_a_hundred_is_skipped_and_one_in_99_is_not(write, bad, position):
    lines = as_jsonl(["Good."] * 99).encode().splitlines()
    lines.insert(position, bad)
    path = write("a.jsonl", b"\n".join(lines))
    good, rejected = split(path)
    assert (good, [(it.file, it.line) for it in rejected]) == (["Good."] * 99, [(path, position + 1)])
    with pytest.raises(GapsumError, match=rf"a\.jsonl, line {position + 1}: "):
        [record_text(record) for record in read_records(path)]
    with pytest.raises(GapsumError, match=rf"a\.jsonl, line {position + 1}: .* 1 of 99"):
        split(write("a.jsonl", b"\n".join(lines[:-1])))


@pytest.mark.parametrize("later", ["Good.", '"Good."'])
@pytest.mark.parametrize("bad", ["1,a,b", "1", "1,a,", '1,"a" b', '1,"never closed'])
def test_a_bad_csv_row_costs_only_itself(write, bad, later):
    good, rejected = split(write("a.csv", f"id,text\n0,Good.\n{bad}\n" + f"2,{later}\n" * 120))
    assert (good, [it.line for it in rejected]) == (["Good."] * 121, [3])


def test_a_bad_byte_does_not_change_how_the_other_rows_are_decoded(write):
    good, rejected = split(write("a.csv", as_csv(["Café."] + ["Plain."] * 99).encode() + b"100,Bad \xe9.\n"))
    assert (good, [it.line for it in rejected]) == (["Café."] + ["Plain."] * 99, [102])


def test_windows_1252_that_shows_only_late_in_a_file_is_not_guessed(write):
    expected = ["Plain words."] * 20_000 + ["Café."]
    path = write("a.csv", as_csv(expected).encode("cp1252"))
    good, rejected = split(path)
    assert (good, [it.line for it in rejected]) == (expected[:-1], [20_002])
    assert [item.text for item in read_documents(path, encoding="cp1252")] == expected


def test_tsv_without_quoting_keeps_its_quotes(write):
    expected = ['"Yes," he said.', '"It opens here', "and goes on", 'and ends here"', '"Never closed', "Last."]
    assert texts(write("a.tsv", "id\ttext\n" + "".join(f"1\t{text}\n" for text in expected))) == expected


def test_a_single_column_may_hold_commas(write):
    assert texts(write("a.csv", "text\nOne, two.\nThree, four.\n")) == ["One, two.", "Three, four."]


def test_unknown_columns_with_rows_longer_than_the_sample(write):
    long = "Word, word. " * 20_000
    path = write("a.csv", f'Source,Target\n"{long}",short\n')
    assert [record.fields for record in read_records(path)] == [{"source": long, "target": "short"}]


@pytest.mark.parametrize(
    "content", [as_jsonl(["a"] * 1500, "prose"), "oops\n" * 1500, as_jsonl([""] * 1500)], ids="abc"
)
def test_a_hopeless_file_fails_before_its_end(write, content):
    with pytest.raises(GapsumError, match="none of the first 1,000 records"):
        split(write("a.jsonl", content + as_jsonl(["Good."])))


@pytest.mark.parametrize(
    ("stored", "expected"),
    [
        (r'"a\ud800b \ud83d\ude00"', "a\ufffdb 😀"),
        (r'"a\u0000b"', "ab"),
        (r'"a\r\nb\rc"', "a\nb\nc"),
        ('"a\u2028b"', "a\u2028b"),
        ('["a", "b"]', "a\nb"),
        ('""', ""),
        ('"a", "score": NaN', "a"),
        ('"a", "TEXT": "b"', "a"),
    ],
)
def test_text_is_made_safe(write, stored, expected):
    assert texts(write("a.jsonl", f'{{"text": {stored}}}\n')) == [expected]


def test_the_text_column_can_be_named_and_does_not_drift(write):
    assert record_text(Record({"description": "b", "article": "a"}, "f", 1)) == "a"
    assert texts(write("a.parquet", as_parquet({"text": ["a"], "Prose": ["b"]})), "PROSE") == ["b"]
    good, rejected = split(write("a.jsonl", as_jsonl(["a"] * 99) + as_jsonl(["b"], "description")))
    assert (good, [it.line for it in rejected]) == (["a"] * 99, [100])
    assert texts(write("a.jsonl", '{"body": "a"}\n{"body": "b", "text": "c"}')) == ["a", "c"]


def test_bad_parquet_rows_are_numbered(write):
    column = pyarrow.array([*[b"a"] * 300, None, b"\xff", b"b" * (MAX_RECORD_BYTES + 1)]).view(pyarrow.string())
    good, rejected = split(write("a.parquet", as_parquet({"text": column}, row_group_size=200)))
    assert (good, [it.line for it in rejected]) == (["a"] * 300, [301, 302, 303])


@pytest.mark.parametrize(
    ("name", "before", "filling", "after", "line"),
    [
        ("a.jsonl", '{"text": "a"}\n' * 99 + '{"text": "', "x", '"}\n{"text": "a"}\n', 100),
        ("a.json", "[" + '{"text": "a"},\n' * 99 + '{"text": "', "x", '"},\n{"text": "a"}]', 100),
        ("a.csv", "id,text\n" + "1,a\n" * 99 + '1,"', "x", '"\n1,a\n', 101),
        ("a.tsv", "id\ttext\n" + "1\ta\n" * 99 + "1\t", "x", "\n1\ta\n", 101),
        ("a.txt", "a\n" * 99, "x", "\na\n", 100),
    ],
    ids=["jsonl", "json", "csv", "tsv", "txt"],
)
def test_a_huge_record_is_refused_without_being_held(write, name, before, filling, after, line):
    middle = zstandard.compress(filling.encode() * 1_000_000) * 60
    path = write(name, zstandard.compress(before.encode()) + middle + zstandard.compress(after.encode()))
    tracemalloc.start()
    try:
        good, rejected = split(path)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (good, [it.line for it in rejected]) == (["a"] * 100, [line])
    assert "over 10 MB" in rejected[0].reason
    assert peak < 30_000_000


def test_a_huge_csv_cell_of_many_lines(write):
    start = "id,text\n" + "1,a\n" * 200 + '1,"' + ("x" * 9999 + "\n") * 1100
    good, rejected = split(write("a.csv", start + '"\n1,a\n1,a,b\n'))
    assert (good, [it.line for it in rejected]) == (["a"] * 201, [202, 1304])
    with pytest.raises(GapsumError, match="line 202: a quote in this row"):
        split(write("a.csv", start))


def test_a_large_text_file_is_divided(write, capsys):
    paragraphs = [f"Part {i}.\n" + "Words. " * 300 + "End." for i in range(600)]
    assert texts(write("a.txt", "\n\n".join(paragraphs))) == paragraphs
    assert "blank lines separate" in capsys.readouterr().err
    lines = [paragraph.replace("\n", " ") for paragraph in paragraphs]
    assert texts(write("a.txt", "\n".join(lines).replace("\n", "\n\n", 2))) == lines
    assert "each line" in capsys.readouterr().err
    pieces = texts(write("a.txt", "Head.\n\n" * 20 + "\n".join(lines)))[20:]
    assert (len(pieces), "\n".join(pieces)) == (2, "\n".join(lines))


def test_lines_stay_in_step(write):
    content = "one\r\n\r\ntwo\rstill two\u2028and on\r\nthree".encode("utf-16")
    assert list(read_lines(write("a.src.gz", gzip.compress(content)))) == [
        "one",
        "",
        "two\rstill two\u2028and on",
        "three",
    ]


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.csv", "a.txt"])
def test_an_empty_file_has_no_records(write, name):
    assert texts(write(name, "")) == texts(write(name, "\n")) == []


@pytest.mark.realdata
@pytest.mark.parametrize(
    ("name", "field"),
    [("unlabelled/c4_en_train.jsonl.gz", "text"), ("other/bigpatent/a/data000000000000.gz", "description")],
)
def test_real_files_equal_the_standard_library(real_data, name, field):
    with gzip.open(real_data / name) as file:
        assert texts(str(real_data / name)) == [json.loads(line)[field] for line in file]
