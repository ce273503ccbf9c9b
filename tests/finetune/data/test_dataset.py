"""Users' own files: formats, splits, bad rows and the cache."""

import csv
import gzip
import io
import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest

from finetune.data import store
from finetune.data.dataset import InputSettings, LabelledExample, check_dataset, load_dataset, sample_indices
from finetune.data.documents import read_labelled
from gapsum.io import storage
from gapsum.labelled.catalog import find_known_dataset, short_name
from gapsum.runtime.errors import GapsumError
from gapsum.runtime.seeds import permutation

USUAL = InputSettings()


def rows(count, tag="r", document="document", summary="summary"):
    return [{document: f'Café "{tag}", number {n}.\nMore.', summary: f"Summary {tag}{n}"} for n in range(count)]


def write(path, records):
    path.parent.mkdir(parents=True, exist_ok=True)
    table = [list(records[0]), *(list(record.values()) for record in records)] if records else []
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), path)
    elif path.suffix == ".xlsx":
        write_workbook(path, Sheet=table)
    elif path.suffix in (".csv", ".tsv"):
        with path.open("w", newline="", encoding="utf-8") as file:
            csv.writer(file, delimiter="," if path.suffix == ".csv" else "\t").writerows(table)
    else:
        data = "".join(json.dumps(record) + "\n" for record in records).encode()
        path.write_bytes(gzip.compress(data) if path.suffix == ".gz" else data)
    return str(path)


def write_workbook(path, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, table in sheets.items():
        sheet = book.create_sheet(title)
        for row in table:
            sheet.append(row)
    book.save(path)
    return str(path)


def load(path, **columns):
    check_dataset(str(path), InputSettings(**columns))
    return load_dataset(str(path), InputSettings(**columns))


def sizes(dataset):
    return tuple(len(dataset.splits[split]) for split in ("train", "validation", "test"))


def pairs(*splits):
    return sorted((row.document, *row.references) for split in splits for row in split)


def test_every_format_gives_the_same_rows_splits_and_fingerprint(tmp_path):
    names = ["a.jsonl", "a.jsonl.gz", "a.csv", "a.tsv", "a.parquet", "a.xlsx"]
    loaded = [load(write(tmp_path / name, rows(30))) for name in names]
    for dataset in loaded:
        assert pairs(*dataset.splits.values()) == sorted(tuple(row.values()) for row in rows(30))
        assert list(dataset.splits["test"]) == list(loaded[0].splits["test"])
    assert len({dataset.fingerprint for dataset in loaded}) == 1


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"all.jsonl": 1}, (1, 0, 0)),
        ({"all.jsonl": 2}, (1, 0, 1)),
        ({"all.jsonl": 5}, (3, 1, 1)),
        ({"a.jsonl": 4, "b.csv": 6}, (8, 1, 1)),
        ({"train.jsonl": 100}, (80, 10, 10)),
        ({"train.jsonl": 20, "test.csv": 3}, (18, 2, 3)),
        ({"Train.jsonl": 20, "dev.tsv": 3}, (18, 3, 2)),
        ({"test.jsonl": 4}, (0, 0, 4)),
        ({"news_train.jsonl": 5, "news_val.jsonl": 2, "news-test.jsonl": 3}, (5, 2, 3)),
        (
            {"data/train-00000-of-00002.parquet": 3, "data/train-00001-of-00002.parquet": 4, "data/test.csv": 1},
            (6, 1, 1),
        ),
        ({"africa_train.jsonl": 20, "africa_test.jsonl": 3}, (18, 2, 3)),
        ({"train.jsonl": 20, "ca_test.jsonl": 3, "america_test.csv": 4}, (18, 2, 7)),
        ({"africa_tests/train.jsonl": 20, "africa_tests/test.jsonl": 3}, (18, 2, 3)),
        ({"blood_test_train.csv": 20, "blood_test_test.csv": 3}, (18, 2, 3)),
        ({"DevOps_train.csv": 5, "DevOps_dev.csv": 2, "DevOps_test.csv": 3}, (5, 2, 3)),
        ({"médiéval.jsonl": 4, "latest.csv": 3, "constraints.tsv": 3}, (8, 1, 1)),
        ({"train/a/data0.gz": 2, "train/b/data0.gz": 3, "val/a/data0.gz": 2, "test/a/data0.gz": 1}, (5, 2, 1)),
    ],
)
def test_splits_are_found_or_drawn_and_hold_every_row_once(tmp_path, files, expected):
    written = []
    for name, count in files.items():
        write(tmp_path / name, rows(count, name))
        written += [tuple(row.values()) for row in rows(count, name)]
    dataset = load(tmp_path)
    assert sizes(dataset) == expected
    assert pairs(*dataset.splits.values()) == sorted(written)
    assert len({row.id for split in dataset.splits.values() for row in split}) == len(written)


def test_the_folders_above_a_set_and_the_host_in_a_maildir_name_no_split(tmp_path):
    folder = tmp_path / "test/ca_test"
    write(folder / "a.jsonl", rows(10))
    assert sizes(load(folder)) == (8, 1, 1)
    (inbox := tmp_path / "Maildir/cur").mkdir(parents=True)
    for n in range(10):
        (inbox / f"170000000{n}.M1P2.dev-box:2,S").write_text(
            f"From: a@b.c\nMessage-ID: <{n}>\nSubject: {n}\n\nNo. {n}"
        )
    assert sizes(load(inbox.parent)) == (8, 1, 1)


@pytest.mark.parametrize("name", ["climate.article.txt", "job.title.txt", "MegaGiga/input.txt"])
def test_a_text_file_that_is_named_a_little_like_gigawords_is_not_line_parallel(tmp_path, name):
    for path in (tmp_path / name, tmp_path / "plain.txt"):
        path.parent.mkdir(exist_ok=True)
        path.write_text("One line\nand another.\n")
    assert list(read_labelled(str(tmp_path / name), USUAL)) == list(read_labelled(str(tmp_path / "plain.txt"), USUAL))


def test_one_file_is_split_whatever_its_name(tmp_path):
    assert sizes(load(write(tmp_path / "test.jsonl", rows(10)))) == (8, 1, 1)


def test_files_that_are_not_read_are_named(tmp_path):
    for name in ["train.jsonl", "test.jsonl", "test_predictions.jsonl", "extra.csv", "old/train.jsonl"]:
        write(tmp_path / name, rows(10, name))
    dataset = load(tmp_path)
    assert sizes(dataset) == (9, 1, 10)
    assert "extra.csv, old/train.jsonl, test_predictions.jsonl" in "\n".join(dataset.notes)
    write(tmp_path / "train.csv", rows(10))
    with pytest.raises(GapsumError, match=r"train\.csv and .*train\.jsonl look like the same rows twice"):
        load(tmp_path)


def test_test_documents_that_occur_in_training_are_reported(tmp_path):
    write(tmp_path / "train.jsonl", rows(5))
    write(tmp_path / "dev.jsonl", rows(2, "dev"))
    copy = {
        "id": "copy",
        "document": rows(1)[0]["document"].replace("\n", "  ").replace("More", "MORE"),
        "summary": "x",
    }
    write(tmp_path / "test.jsonl", [*rows(2, "test"), copy])
    (warning,) = (note for note in load(tmp_path).notes if note.startswith("Warning"))
    assert "1 of the 3 test documents also occur in training (such as copy)" in warning


@pytest.mark.parametrize(
    ("document", "summary"),
    [
        *(("article", "highlights"), ("text", "summary"), ("text", "headline"), ("documents", "tldr")),
        *(("description", "abstract"), ("article", "abstract"), ("Email_Body ", "SUBJECT_LINE")),
    ],
)
def test_usual_columns(tmp_path, document, summary):
    dataset = load(write(tmp_path / "a.csv", rows(3, "r", document, summary)))
    assert pairs(*dataset.splits.values()) == [tuple(row.values()) for row in rows(3)]


def test_other_columns_are_listed_and_can_be_named(tmp_path):
    path = write(tmp_path / "a.parquet", rows(3, "r", "story", "gist"))
    with pytest.raises(GapsumError, match=r"no column 'document' \(found: 'story', 'gist'\).*--document-field"):
        check_dataset(path, USUAL)
    with pytest.raises(GapsumError, match=r"no column 'summary' \(found: 'story', 'gist'\).*--summary-field"):
        check_dataset(path, InputSettings(document_field="story"))
    with pytest.raises(GapsumError, match="no column 'typo'"):
        list(read_labelled(path, InputSettings(document_field="story", summary_field="typo")))
    assert sizes(load(path, document_field="Story", summary_field="gist")) == (1, 1, 1)


def test_a_list_is_several_references(tmp_path):
    path = write(tmp_path / "a.jsonl", [{"id": 7, "document": ["One.", "Two."], "summary": [" A ", "B"]}])
    assert list(load(path).splits["train"]) == [LabelledExample("7", "One.\nTwo.", ("A", "B"))]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"document": "Text.", "summary": " "}, "the summary is empty"),
        ({"document": "Text.", "summary": None}, "the summary is empty"),
        ({"document": "Text.", "summary": float("nan")}, "the summary is empty"),
        ({"document": "Text.", "summary": []}, "the summary is empty"),
        ({"document": None, "summary": "S"}, "the document is empty"),
        ({"document": "", "summary": ""}, "the summary is empty"),
        ({"document": "Text.", "headline": "S"}, "there is no column 'summary'"),
        ({"text": "Text.", "summary": "S"}, "there is no column 'document'"),
        ({"document": "Text.", "summary": {"a": 1}}, "'summary' is an object"),
    ],
)
def test_a_bad_row_is_an_error_with_its_line(tmp_path, row, message):
    with pytest.raises(GapsumError, match=rf"a\.jsonl, line 201: {message}"):
        load(write(tmp_path / "a.jsonl", [*rows(200), row]))


def test_a_ragged_row_and_an_empty_file_are_errors(tmp_path):
    (tmp_path / "a.csv").write_text("document,summary\na,b\nc,d,e\n")
    with pytest.raises(GapsumError, match="line 3: the header has 2 cells and this row 3"):
        load(tmp_path / "a.csv")
    with pytest.raises(GapsumError, match="has no row"):
        check_dataset(write(tmp_path / "a.jsonl", []), USUAL)


@pytest.mark.parametrize(("source", "target"), [("src", "tgt"), ("source", "target"), ("src.txt", "tgt.txt")])
def test_line_parallel_files_keep_in_step(tmp_path, source, target):
    documents, summaries = tmp_path / f"test.{source}", tmp_path / f"test.{target}"
    documents.write_text("One\u2028one.\n\nThree.\n", encoding="utf-8")
    summaries.write_bytes(b"1\r\n\r\n3")
    dataset = load(tmp_path)
    assert pairs(dataset.splits["test"]) == [("One\u2028one.", "1"), ("Three.", "3")]
    assert "Rows left out (the summary is empty): 1" in "\n".join(dataset.notes)
    assert [row.references for row in read_labelled(str(documents), USUAL)] == [("1",), (), ("3",)]
    summaries.write_text("1\n2\n\n")
    with pytest.raises(GapsumError, match=rf"{source}, line 2: the document is empty"):
        load(tmp_path)
    summaries.write_text("1\n\n3\n4\n5\n")
    with pytest.raises(GapsumError, match=rf"{source} has 3 lines and .*{target} has 5"):
        load(tmp_path)
    summaries.unlink()
    assert [row.document for row in read_labelled(str(documents), USUAL)] == ["One\u2028one.", "", "Three."]
    with pytest.raises(GapsumError, match=r"no \.tgt or \.target file"):
        load(tmp_path)


def test_workbooks_as_people_keep_them(tmp_path, capsys):
    table = [["Summary"], [], [None, "Document", "Summary"], [None, "A_x000D_\nB", 2024], [], [None, 0.1 + 0.2, True]]
    path = write_workbook(tmp_path / "a.xlsx", Notes=[["Made in May"]], Data=table)
    assert pairs(read_labelled(path, USUAL)) == [("0.3", "TRUE"), ("A\nB", "2024")]
    assert "only the sheet 'Data' is read, and not 'Notes'" in capsys.readouterr().err
    for bad in ("#N/A", "=A1", None):
        with pytest.raises(GapsumError, match="line 7: the summary is empty"):
            load(write_workbook(tmp_path / "b.xlsx", Data=[*table, [None, "Text.", bad]]))
    (tmp_path / "c.xlsx").write_bytes((tmp_path / "a.xlsx").read_bytes()[:-100])
    with pytest.raises(GapsumError, match="cut off or damaged"):
        load(tmp_path / "c.xlsx")


def test_reading_without_labels_gives_every_row(tmp_path, monkeypatch):
    path = write(
        tmp_path / "a.jsonl", [{"text": "A", "target": 1}, {"text": None}, {"id": "x", "text": "C", "target": "c"}]
    )
    expected = [LabelledExample("1", "A", ()), LabelledExample("2", "", ()), LabelledExample("x", "C", ("c",))]
    assert list(read_labelled(path, USUAL)) == expected
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO((tmp_path / "a.jsonl").read_bytes())))
    assert list(read_labelled("-", USUAL)) == expected
    (tmp_path / "test.txt").write_text("Plain.\n")
    for argument, name in ((tmp_path, "test.txt"), (tmp_path / "*", str(tmp_path / "test.txt"))):
        assert list(read_labelled(str(argument), USUAL)) == [*expected, LabelledExample(name, "Plain.", ())]


@pytest.fixture
def writes(monkeypatch):
    calls, real = [], store.write_splits
    monkeypatch.setattr(store, "write_splits", lambda *arguments: calls.append(1) or real(*arguments))
    return calls


def test_callers_at_once_prepare_once_and_read_the_same(tmp_path, writes, monkeypatch, capsys):
    monkeypatch.setattr(store, "_BATCH_ROWS", 7)
    write(tmp_path / "test.jsonl", rows(300))
    with ThreadPoolExecutor(8) as pool:
        read = list(pool.map(lambda _: list(load_dataset(str(tmp_path), USUAL).splits["test"]), range(8)))
    expected = [LabelledExample(f"test-{n}", row["document"], (row["summary"],)) for n, row in enumerate(rows(300), 1)]
    assert read == [expected] * 8
    split = load(tmp_path).splits["test"]
    assert (split[-1], list(split[5:20:3])) == (expected[-1], expected[5:20:3])
    assert (len(writes), capsys.readouterr().err) == (1, "")


def test_a_change_is_noticed_though_size_and_time_stay(tmp_path):
    path = write(tmp_path / "a.jsonl", rows(5, "a"))
    before, status = load(path), os.stat(path)
    write(tmp_path / "a.jsonl", rows(5, "b"))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    after = load(path)
    assert after.fingerprint != before.fingerprint
    assert '"b"' in after.splits["train"][0].document


def test_remote_files(tmp_path):
    for count in (10, 20):
        write(tmp_path / "a.jsonl", rows(count))
        storage.copy_file(str(tmp_path / "a.jsonl"), f"memory://{tmp_path.name}/train.jsonl")
        assert sum(sizes(load(f"memory://{tmp_path.name}"))) == count


def test_checking_writes_nothing_and_a_bad_cache_gets_a_message(tmp_path, monkeypatch):
    path = write(tmp_path / "a.jsonl", rows(5))
    monkeypatch.setenv("GAPSUM_CACHE", str(tmp_path / "cache"))
    check_dataset(path, USUAL)
    assert os.listdir(tmp_path) == ["a.jsonl"]
    (tmp_path / "cache").touch()
    with pytest.raises(GapsumError, match="Set GAPSUM_CACHE"):
        load(path)


def test_subsets_are_nested_and_never_change():
    def split_mix(state):
        state = (state ^ state >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        state = (state ^ state >> 27) * 0x94D049BB133111EB % 2**64
        return state ^ state >> 31

    assert split_mix(0x9E3779B97F4A7C15) == 0xE220A8397B1DCDAF  # The generator's first output for the seed 0.
    assert list(permutation(50, 9)) == sorted(
        range(50), key=lambda n: split_mix((9 + (n + 1) * 0x9E3779B97F4A7C15) % 2**64)
    )
    assert sample_indices(1000, 5, 0) == [340, 765, 334, 735, 839]
    assert sample_indices(1000, 100, 1)[:10] == sample_indices(1000, 10, 1) != sample_indices(1000, 10, 2)
    assert sorted(sample_indices(20, 50, 0)) == list(sample_indices(20, None, 0)) == list(range(20))
    assert sample_indices(20, 0, 0) == []


@pytest.mark.parametrize(
    ("argument", "name", "is_known"),
    [
        ("xsum", "xsum", True),
        ("xsum=a/b=c", "xsum", True),
        ("./xsum", "xsum", False),
        ("data/My notes.jsonl.gz", "My-notes", False),
        ("s3://bucket/set-v1.2/", "set-v1.2", False),
        ("news/*.csv", "news", False),
    ],
)
def test_names(argument, name, is_known):
    assert (short_name(argument), find_known_dataset(argument) is not None) == (name, is_known)


@pytest.mark.parametrize(
    ("argument", "message"),
    [("cnndm", "Did you mean cnn_dailymail"), ("xsum=", "is empty"), ("-", "pipe"), ("no/file.csv", "does not exist")],
)
def test_bad_arguments(argument, message):
    with pytest.raises(GapsumError, match=message):
        check_dataset(argument, USUAL)


def test_files_are_not_passed_over_for_a_name_that_only_may_be_a_splits(tmp_path):
    for name in ("blood_test_results.csv", "urine_results.csv"):
        write(tmp_path / name, rows(5, name))
    with pytest.raises(GapsumError, match=r"urine_results\.csv would then go unread"):
        load(tmp_path)
