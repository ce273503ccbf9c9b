"""Tables as pandas, R and people write them, and the choice of their columns."""

import json
import pickle

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest

from gapsum.cli import main
from gapsum.records import MAX_RECORD_BYTES, read_documents, read_records
from gapsum.runtime.errors import GapsumError

A, B = "The council met. It voted.", "Rain fell. The river rose."
ROWS = [{"text": A, "summary": "x"}, {"text": B, "summary": "y"}]
EXPECTED = [("1", A, "x"), ("2", B, "y")]


@pytest.fixture
def run(tmp_path, capsys):
    """The lines that a command prints for a file, and its standard error."""

    def run(command, name, content, *flags, code=0):
        (tmp_path / name).write_text(content if isinstance(content, str) else json.dumps(content), encoding="utf-8")
        assert main([*command.split(), str(tmp_path / name), *flags]) == code
        out, err = capsys.readouterr()
        return [json.loads(line) for line in out.splitlines()], err

    return run


@pytest.fixture
def read(run):
    def read(*file):
        return [(row["id"], row["document"], row.get("reference")) for row in run("baseline lead", *file)[0]]

    return read


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize(
    "table",
    [
        {"text": [A, B], "summary": ["x", "y"]},
        {"Text": {"0": A, "1": B}, "summary": {"1": "y", "0": "x"}},
        {"0": ROWS[0], "1": ROWS[1]},
        {"test": {"text": [A, B], "summary": ["x", "y"]}},
        {"columns": ["text", "summary"], "index": [0, 1], "data": [[A, "x"], [B, "y"]]},
        {"columns": ["text", "summary"], "data": [[A, "x"], [B, "y"]]},
        {"schema": {"fields": [{"name": "text"}, {"name": "summary"}]}, "data": ROWS},
    ],
    ids=["lists", "columns", "index", "nested", "split", "split without index", "table"],
)
def test_every_orientation_of_json(read, table, indent):
    assert read("a.json", json.dumps(table, indent=indent)) == EXPECTED


def test_row_labels_are_ids(read):
    expected = [("p", A, "x"), ("q", B, "y")]
    assert read("a.json", {"p": ROWS[0], "q": ROWS[1]}) == expected
    assert read("a.json", {"text": {"p": A, "q": B}, "summary": {"p": "x", "q": "y"}}) == expected


def test_a_table_may_be_larger_than_a_record(tmp_path):
    texts = ["x" * (MAX_RECORD_BYTES // 2)] * 3
    (tmp_path / "a.json").write_text(json.dumps({"text": dict(enumerate(texts))}))
    assert [len(item.text) for item in read_documents(str(tmp_path / "a.json"))] == list(map(len, texts))


def test_one_record_with_lists_stays_one(run, read):
    record = {"text": [A, B], "summary": ["x", "y"]}
    for file in [("a.jsonl", record), ("a.json", [record]), ("a.json", {"id": 1} | record)]:
        assert read(*file) == [("1", f"{A}\n{B}", ["x", "y"])]
    assert "is read as one record" in run("baseline lead", "a.json", record | {"summary": ["x", "y", "z"]})[1]
    assert [row["sentences"] for row in run("select", "a.json", {"sentences": [A, B]})[0]] == [[A, B]]


@pytest.mark.parametrize("command", ["baseline lead", "select", "examples --splits train,test"])
@pytest.mark.parametrize(
    ("header", "other", "column"),
    [
        ("source,story,summary", "BBC", "story"),
        ("source,Wortlaut,target", "The New York Times", "wortlaut"),
        ("source,story,summary", "https://example.org/" + "long-" * 20, "story"),
        ("description,full_text,summary", "Short blurb.", "full_text"),
        ("description,dialogue,summary", "Short blurb.", "dialogue"),
        ("document,text,summary", "minutes.pdf", "text"),
        ("notes,source,target", "A remark that is much longer than the source that it is about.", "source"),
        ("status,description,summary", "Closed for now", "description"),
    ],
)
def test_the_real_text_is_taken_and_named_once(run, command, header, other, column):
    rows, err = run(command, "a.csv", f"{header}\n{other},{A},x\n{other},{B},y\n")
    assert sorted(row.get("document") or " ".join(row["sentences"]) for row in rows) == [B, A]
    assert err.count(f"Documents are read from the column '{column}', not '{header.split(',')[0]}'") == 1


def test_length_is_measured_in_any_script_and_format(tmp_path):
    text = "市议会周一开会批准了修建新桥的计划。"
    pyarrow.parquet.write_table(pyarrow.table({"description": ["Two words"], "正文": [text]}), tmp_path / "a.parquet")
    assert [item.text for item in read_documents(str(tmp_path / "a.parquet"))] == [text]


def test_nothing_is_said_without_a_choice(run):
    assert run("baseline lead", "a.csv", f"id,title,text,summary\n1,Bridge,{A},x\n")[1] == ""
    rows, err = run("baseline lead", "a.csv", f"source,story\nBBC,{A}\n", "--document-field", "source")
    assert (rows[0]["document"], err) == ("BBC", "")
    assert (
        "Summaries are read from the column 'summary', not 'headline'"
        in (run("baseline lead", "a.csv", f"text,headline,summary\n{A},x,y\n")[1])
    )


def test_a_publisher_is_no_document(run):
    assert "--document-field" in run("baseline lead", "a.csv", f"source,abstract\nBBC,{A}\n", code=2)[1]


@pytest.mark.parametrize(
    "prose",
    [
        "Text, images, and video\nWe sell text, images, and video.\nCall today, or tomorrow, please.",
        "Body, mind\nFirst, breathe.\nThen, rest.",
        "Source; AP\nIt rained; it stopped.",
    ],
)
def test_prose_with_commas_is_one_document(read, prose):
    assert read("a.txt", prose) == [("1", prose, None)]


@pytest.mark.parametrize("suffix", ["csv", "tsv", "txt"])
@pytest.mark.parametrize(
    "content",
    [
        f"text,summary,notes\n{A},x,check\n{B},y\n",
        f"text;summary;notes;more\n{A};x\n{B};y\n",
        f"text, summary\n{A}, x\n{B}, y\n",
        f'"text"\t"summary"\n"1"\t"{A}"\t"x"\n"2"\t"{B}"\t"y"\n',
        f'"text","summary"\n"Mazda RX4","{A}","x"\n"Valiant","{B}","y"\n',
        f"text\tsummary\t\n7\t{A}\tx\t\n3\t{B}\ty\t\n",
        f'"","text","summary"\n"1","{A}","x"\n"2","{B}","y"\n',
        f"text,summary,Note,Note\n{A},x,a,b\n{B},y,c,d\n",
        f"id,text,id,text,summary\n1,{A},8,{A},x\n2,{B},9,,y\n",
    ],
    ids=["short", "all short", "spaces", "R", "R names", "R unquoted", "R csv", "twice", "joined"],
)
def test_uneven_tables(read, suffix, content):
    assert read(f"a.{suffix}", content) == EXPECTED


def test_r_escapes_quotes_with_a_backslash(read):
    assert read("a.tsv", '"text"\n"1"\t"\\"Yes\\", he said."\n') == [("1", '"Yes", he said.', None)]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (f"text,summary,Summary\n{A},x,y\n", "line 2: two columns are named 'summary'"),
        (f"id,title,text\n1,a,{A}\n2,b\n", "line 3: the header has 3 cells and this row 2"),
        ("text,summary\nWell,it rained.,x\nSo,it stopped.,y\n", "line 2: the header has 2 cells and this row 3"),
    ],
)
def test_ambiguous_tables_are_refused(run, content, message):
    assert message in run("baseline lead", "a.csv", content, code=2)[1]


@pytest.mark.parametrize("number", ["123456789012345678901234", "-9223372036854775809", "2101.10", "12e3", "2024", "0"])
def test_ids_and_summaries_keep_their_digits(read, number):
    record = f'{{"id": {number}, "text": "{A}", "summary": {number}}}'
    assert read("a.jsonl", f"{record}\n{record}\n") == [(number, A, number)] * 2
    assert read("a.json", f'{{"id": [{number}], "text": ["{A}"], "summary": [{number}]}}') == [(number, A, number)]


def test_rows_without_names_get_a_remedy(tmp_path):
    (tmp_path / "a.json").write_text(json.dumps([[A, "x"]]))
    with pytest.raises(GapsumError, match="orient='records'"):
        list(read_documents(str(tmp_path / "a.json")))


def test_a_models_name_beside_the_columns(tmp_path, capsys):
    (tmp_path / "a.json").write_text(json.dumps({"predictions": ["a", "b"], "references": ["b", "a"], "model": "m"}))
    assert main(["evaluate", str(tmp_path / "a.json"), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["rouge1"] == 0


def test_unquoted_row_names_before_a_column_without_a_usual_name(read):
    assert read("a.tsv", f"title\ttext\tsummary\n1\tT\t{A}\tx\n2\tU\t{B}\ty\n") == EXPECTED


@pytest.mark.parametrize(
    "second",
    [
        f"summary,text\ny,{B}\n",
        f"\ufeffTEXT, Summary\n{B},y\n",
        f'\n"summary","year","text"\ny,2024,{B}\n',
        f",text,summary\n0,{B},y\n",
    ],
)
def test_joined_files_are_read_by_their_own_headers(read, second):
    assert read("a.csv", f"text,summary\n{A},x\n{second}") == EXPECTED


@pytest.mark.parametrize("header", ["article,highlights", "text;summary", "text\tsummary", "id,text"])
def test_a_second_header_that_does_not_fit_is_named(run, header):
    _, error = run("baseline lead", "a.csv", f"text,summary\n{A},x\n{header}\n{B},y\n", code=2)
    assert "line 3 is a second header" in error


def test_cells_that_are_also_names_of_columns_stay(read):
    content = f"text,summary,kind\n{A},abstract,article\nText,A word.,body\nGood read,abstract,article\n"
    assert read("a.csv", content) == [("1", A, "abstract"), ("2", "Text", "A word."), ("3", "Good read", "abstract")]


def test_joined_tables_in_a_sheet(tmp_path):
    book = openpyxl.Workbook()
    for row in [("text", "summary"), (A, "x"), ("Summary", "Text"), ("y", B)]:
        book.active.append(row)
    book.save(tmp_path / "a.xlsx")
    assert [record.fields for record in read_records(str(tmp_path / "a.xlsx"))] == ROWS


@pytest.mark.parametrize("name", ["a.csv", "a.md"])
@pytest.mark.parametrize(
    "content",
    [
        f"| text | summary |\n|---|---|\n| {A} | x |\n| {B} | y |\n",
        f"|    | text | summary |\n|---:|:-----|:-:|\n|  0 | {A} | x |\n|  1 | {B} | y |\n\n",
        f"text | summary\n--- | ---\n{A} | x\n{B} | y\n",
    ],
)
def test_markdown_tables(read, name, content):
    assert read(name, content) == EXPECTED


def test_a_code_fence_around_a_table_is_no_row(read):
    assert read("a.csv", f"```csv\ntext,summary\n{A},x\n{B},y\n```\n") == EXPECTED


def test_quotes_and_bars_in_a_markdown_table(read):
    assert read("a.csv", '|text|summary|\n|-|-|\n|"Yes," a \\| b.|x|\n') == [("1", '"Yes," a | b.', "x")]


@pytest.mark.parametrize(
    "content",
    [
        f" text | summary\n------+--------\n {A} | x\n(1 row)\n",
        f"+------+---------+\n| text | summary |\n+======+=========+\n| {A} | x |\n+------+---------+\n",
        f"text,summary\n----,-------\n{A},x\n",
    ],
)
def test_other_drawn_tables_are_refused(run, content):
    assert "drawn for the screen" in run("baseline lead", "a.csv", content, code=2)[1]


@pytest.mark.parametrize(
    ("content", "kind"),
    [
        (rb"{\rtf1\ansi Hello \b world\b0 .}", "RTF"),
        (r"{\rtf1\ansi Hello.}".encode("utf-8-sig"), "RTF"),
        ('<?xml version="1.0"?><a>Hello.</a>'.encode("utf-16"), "XML"),
        (b"<!-- saved from url -->\n<html\n><p>Hello.</p></html>", "HTML"),
        (b"%!PS-Adobe-3.0\n(Hello.) show", "PostScript"),
        (pickle.dumps([A * 50]), "pickle"),
        (b"SQLite format 3\0" + A.encode() * 50, "SQLite"),
    ],
)
def test_other_formats_under_the_name_of_text_are_refused(tmp_path, content, kind):
    for name in ("a.txt", "a.csv"):
        (tmp_path / name).write_bytes(content)
        with pytest.raises(GapsumError, match=kind):
            list(read_documents(str(tmp_path / name)))


@pytest.mark.parametrize(
    "content",
    [
        {"data": ROWS},
        {"version": "1.0", "id": "set", "description": "Two reports.", "data": ROWS},
        {"status": "ok", "articles": ROWS, "errors": [], "authors": [{"name": "Ann"}]},
        {"meta": {"count": 2}, "response": {"docs": ROWS}},
        {"documents": ROWS},
        {"description": "Two reports.", "articles": ROWS},
        {"features": [{"name": "text"}], "rows": [{"row_idx": 7, "row": row} for row in ROWS]},
        {"hits": {"total": {"value": 2}, "hits": [{"_score": 1, "_source": row} for row in ROWS]}},
    ],
)
def test_rows_inside_a_wrapper(read, content):
    assert read("a.json", content) == read("a.json", json.dumps(content, indent=2)) == EXPECTED


@pytest.mark.parametrize("column", ["text", "description"])
def test_a_record_with_a_list_of_objects_is_no_wrapper(read, column):
    assert read("a.json", {column: A, "comments": [{"text": "One."}, {"text": "Two."}]}) == [("1", A, None)]


def test_a_record_with_items_that_have_no_text_is_no_wrapper(read):
    assert read("a.json", {"description": A, "items": [{"sku": "1"}]}) == [("1", A, None)]


def test_splits_in_one_object_are_not_mixed(run):
    assert "'train', 'test'" in run("baseline lead", "a.json", {"train": ROWS, "test": ROWS}, code=2)[1]


@pytest.mark.parametrize("names", [("URL", "url"), ("url", "URL"), ("Url", "URL")])
def test_keys_that_differ_only_in_case_keep_both_values(run, names):
    record = {"document": A, "prediction": A} | dict(zip(names, "ab", strict=True))
    for file in [("a.jsonl", record), ("a.csv", f"{','.join(record)}\n{','.join(record.values())}\n")]:
        (row,), _ = run("factcheck --model words", *file)
        assert sorted(value for name, value in row.items() if name.lower() == "url") == ["a", "b"]
