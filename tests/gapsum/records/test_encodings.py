"""Text is UTF-8 or what `--encoding` names, in every command, and nothing is misread in silence."""

import codecs
import encodings.aliases
import gzip
import io
import json
import os
import sys

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest
from shards import make_shards

from finetune import BaselineSettings, baseline
from finetune.data.dataset import InputSettings, load_dataset
from finetune.data.documents import read_labelled
from finetune.data.in_memory import rows_to_cached_dataset
from gapsum.cli import main
from gapsum.commands.command import read_toml
from gapsum.commands.settings import setting_specs
from gapsum.commands.table import load
from gapsum.records import Document, Rejected, compression, read_documents, read_lines, read_records
from gapsum.records.input_file import find_codec
from gapsum.runtime.errors import GapsumError

POLISH = "Łódź jest duża."
TABLE = f"document,summary\n{POLISH},Łódź\n"
LINE = json.dumps({"document": POLISH, "summary": "Łódź"}, ensure_ascii=False) + "\n"


@pytest.fixture
def write(tmp_path):
    def write(name, content):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(content)
        return str(tmp_path / name)

    return write


def documents(path, encoding="utf-8"):
    return [row.document for row in read_labelled(path, InputSettings(encoding=encoding))]


@pytest.mark.parametrize(
    ("name", "codec", "text"),
    [
        ("windows-1250", "cp1250", POLISH),
        ("CP1250", "cp1250", POLISH),
        ("latin2", "iso8859-2", POLISH),
        ("latin-1", "latin-1", "Grüße"),
        ("latin-1", "cp1252", "It’s 5 €"),
        ("ISO-8859-1", "cp1252", "It’s 5 €"),
        ("Shift_JIS", "cp932", "①表示ソフト"),
        ("cp932", "cp932", "①表示ソフト"),
        ("gbk", "gbk", "朱镕基的会议"),
        ("mac_roman", "mac-roman", "Café"),
        ("UTF-16", "utf-16", POLISH),
        ("utf-16le", "utf-16-le", POLISH),
        ("utf-16-be", "utf-16-be", POLISH),
        ("utf-32", "utf-32", POLISH),
        ("utf-8-sig", "utf-8-sig", POLISH),
        ("utf-8-sig", "utf-8", POLISH),
    ],
)
def test_a_named_encoding_is_read_in_every_text_format(write, monkeypatch, name, codec, text):
    monkeypatch.setattr(compression, "_CHUNK_BYTES", 3)
    row = json.dumps({"text": text}, ensure_ascii=False)
    files = {
        "a.csv": f'Export\r\n\r\nID;TEXT\r\n1;"{text}"\r\n;\r\n',
        "a.tsv": f"id\ttext\n1\t{text}\n",
        "a.jsonl": f"{row}\n",
        "a.json": f"[\n{row}\n]",
        "a.txt": text,
        "a.src": f"{text}\n",
    }
    for file, content in files.items():
        assert documents(write(file, content.encode(codec)), name) == [text], file
    assert documents(write("b.csv.gz", gzip.compress(files["a.csv"].encode(codec))), name) == [text]


def test_spellings_of_an_encoding_give_one_setting():
    assert len({InputSettings(encoding=name) for name in ("Windows-1250", "cp1250", "1250")}) == 1
    assert {InputSettings(encoding=name) for name in ("UTF8", "utf-8-sig", "ascii")} == {InputSettings()}
    for codec in filter(None, map(find_codec, encodings.aliases.aliases)):
        assert find_codec(codec) == codec


@pytest.mark.parametrize("name", ["polish", "", "hex", "rot13", "idna", "a\0"])
def test_an_unknown_encoding_is_refused_with_the_settings(name):
    with pytest.raises(GapsumError, match=r"--encoding .* is not a known encoding"):
        InputSettings(encoding=name)


@pytest.mark.parametrize(
    ("name", "content", "where"),
    [
        ("a.csv", TABLE, "line 2: the text is"),
        ("a.csv", "document,treść\na,b\n", "line 1: the text is"),
        ("a.csv", f'id,document\n1,"One.\nTwo.\n{POLISH}"\n', "line 2: the text in line 4 is"),
        ("a.csv", f"|document|id|\n|-|-|\n|{POLISH}|1|\n", "line 3: the text is"),
        ("a.jsonl", f'{{"document": "a"}}\n{LINE}', "line 2: the text is"),
        ("a.json", f'[\n{{\n"document": "{POLISH}"\n}}]', "line 2: the text in line 3 is"),
        ("a.json", f'{{\n"document": ["a",\n"{POLISH}"]}}', "line 1: the text in line 3 is"),
        ("a.txt", f"One.\n{POLISH}", "line 2: the text is"),
        ("a.txt", POLISH, "line 1: the text is"),
        ("a.src", f"One.\n{POLISH}", "line 2: the text is"),
    ],
)
def test_bytes_that_do_not_decode_name_the_file_the_line_and_the_flag(write, name, content, where):
    with pytest.raises(GapsumError, match=rf"{name}, {where} not valid UTF-8.*--encoding"):
        documents(write(name, content.encode("cp1250")))


def test_a_bad_byte_in_a_json_table_of_over_10_mb_is_not_blamed_on_its_size(write):
    content = f'{{"document": ["{"a" * 10_000_000}",\n"{POLISH}"]}}'
    with pytest.raises(GapsumError, match=r"line 2: the text is not valid UTF-8.*--encoding"):
        documents(write("a.json", content.encode("cp1250")))


@pytest.mark.parametrize("codec", ["utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("encoding", ["utf-8", "cp1250"])
@pytest.mark.parametrize(("name", "content"), [("a.csv", TABLE), ("a.jsonl", LINE), ("a.txt", "Привет, мир.")])
def test_wide_text_is_not_taken_for_narrow(write, name, content, encoding, codec):
    with pytest.raises(GapsumError, match=r"line 1: .*--encoding utf-16-le"):
        documents(write(name, content.encode(codec)), encoding)


@pytest.mark.parametrize("codec", ["utf-8", "utf-16-be"])
def test_the_byte_order_of_utf_16_is_not_guessed(write, codec):
    with pytest.raises(GapsumError, match="--encoding utf-16-le or utf-16-be"):
        documents(write("a.txt", POLISH.encode(codec)), "utf-16")


@pytest.mark.parametrize("codec", ["utf-8-sig", "utf-16"])
def test_a_byte_order_mark_overrules_the_flag(write, codec):
    assert documents(write("a.csv", TABLE.encode(codec)), "shift_jis") == [POLISH]


def test_a_wrong_byte_order_mark_is_named(write):
    with pytest.raises(GapsumError, match="line 2: the text is not valid UTF-8, which the file's byte-order mark"):
        documents(write("a.csv", codecs.BOM_UTF8 + TABLE.encode("cp1250")), "cp1250")


@pytest.mark.parametrize(
    ("encoding", "bad"), [("utf-8", b"\xa3"), ("cp1253", b"\xd2\xaa"), ("cp932", b"\x81"), ("utf-16-le", b"\0\xd8")]
)
@pytest.mark.parametrize(("name", "row"), [("a.csv", '1,"One.\n@"\n'), ("a.jsonl", '{"text": "One.\\n@"}\n')])
def test_in_a_corpus_bad_bytes_cost_only_their_record(write, name, row, encoding, bad):
    header = "id,text\n" if name == "a.csv" else ""
    before, after = (header + row.replace("@", "Two.") * 50 + row + row.replace("@", "Two.") * 50).split("@")
    items = list(read_documents(write(name, before.encode(encoding) + bad + after.encode(encoding)), encoding=encoding))
    assert [item.text for item in items if isinstance(item, Document)] == ["One.\nTwo."] * 100
    assert isinstance(items[50], Rejected) and "--encoding" in items[50].reason


def test_too_many_bad_records_name_the_flag_even_after_another_fault(write):
    path = write("a.csv", f"id,text\n1,a,b\n2,Good.\n3,{POLISH}\n".encode("cp1250"))
    with pytest.raises(GapsumError, match=r"line 4: .*--encoding.* 2 of 3"):
        list(read_documents(path))


@pytest.mark.parametrize(
    "content", [TABLE.encode("cp1250"), gzip.compress(TABLE.encode("cp1250")), LINE.encode("cp1250")], ids="abc"
)
def test_standard_input(monkeypatch, content):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(content)))
    assert documents("-", "cp1250") == [POLISH]


@pytest.mark.parametrize("first", [LINE, '{"document": "Plain."}\n'])
def test_a_pipe_is_decoded_line_by_line_while_it_is_still_open(first):
    reading_end, writing_end = os.pipe()
    with open(reading_end, "rb"), open(writing_end, "wb", buffering=0) as pipe:
        records = read_records(f"/dev/fd/{reading_end}", ["document"], encoding="cp1250")
        for line in (first, LINE):
            pipe.write(line.encode("cp1250"))
            assert next(records).fields == json.loads(line)
        records.close()


@pytest.mark.parametrize("encoding", ["cp1251", "utf-16", "utf-16-be"])
def test_formats_that_declare_their_encoding_ignore_the_flag(write, tmp_path, encoding):
    pyarrow.parquet.write_table(pyarrow.table({"document": [POLISH]}), tmp_path / "a.parquet")
    book = openpyxl.Workbook()
    for row in (["document"], [POLISH]):
        book.active.append(row)
    book.save(tmp_path / "a.xlsx")
    mail = f"From: a@example.org\r\nContent-Type: text/plain; charset=iso-8859-2\r\n\r\n{POLISH}".encode("iso8859-2")
    mails = [write("a.eml", mail), write("message", mail), write("marked.txt", codecs.BOM_UTF8 + mail)]
    for path in (tmp_path / "a.parquet", tmp_path / "a.xlsx", *mails):
        assert documents(str(path), encoding) == [POLISH], path


def test_mail_that_declares_no_charset_is_not_guessed(write, capsys):
    (document,) = documents(write("a.eml", f"Subject: Plan\n\n{POLISH}".encode("cp1250")))
    assert document == POLISH.encode("cp1250").decode(errors="replace")
    assert "a.eml, line 1: the message has lost characters" in capsys.readouterr().err


def test_a_known_data_set_ignores_the_flag(write, tmp_path):
    write("set/test.jsonl", LINE.encode())
    usual, named = (load_dataset(f"xsum={tmp_path}/set", InputSettings(encoding=name)) for name in ("utf-8", "cp1250"))
    assert (named.folder, named.splits["test"][0].document) == (usual.folder, POLISH)


@pytest.mark.parametrize("encoding", ["cp1250", "utf-16-le"])
def test_what_gapsum_wrote_is_utf_8_whatever_the_flag_says(write, encoding):
    write("summaries.jsonl.job/file-job.json", b"{}")
    paths = [
        write("run/eval/test/predictions.jsonl", LINE.encode()),
        write("corpus/part-00000-00000.jsonl.gz", gzip.compress(LINE.encode())),
        write("summaries.jsonl", LINE.encode()),
        rows_to_cached_dataset([json.loads(LINE)]),
    ]
    for path in paths:
        assert documents(path, encoding) == [POLISH], path
    rows = baseline(BaselineSettings(system="lead", file=[json.loads(LINE)], encoding=encoding))
    assert [row["document"] for row in rows] == [POLISH]


def test_bytes_in_rows_in_memory_must_be_utf_8():
    assert documents(rows_to_cached_dataset([{"text": POLISH.encode(), "image": b"\xff"}, {"text": "a"}])) == [
        POLISH,
        "a",
    ]
    with pytest.raises(GapsumError, match="Row 1: 'text' holds bytes that are not UTF-8"):
        rows_to_cached_dataset([{"text": POLISH.encode("cp1250")}])


def test_the_encoding_is_in_the_cache_key_and_only_the_rows_are_in_the_fingerprint(write):
    path = write("a.csv", TABLE.encode("cp1250"))
    wrong, right = (load_dataset(path, InputSettings(encoding=name)) for name in ("cp1252", "cp1250"))
    assert wrong.splits["train"][0].document.startswith("£ódŸ")
    assert right.splits["train"][0].document == POLISH
    assert right.fingerprint == load_dataset(write("b.csv", TABLE.encode()), InputSettings()).fingerprint
    with pytest.raises(GapsumError, match="--encoding"):
        load_dataset(path, InputSettings())


def test_lines_and_toml(write):
    assert list(read_lines(write("words.txt", POLISH.encode("cp1250")), encoding="cp1250")) == [POLISH]
    toml = f'steps = 1\nout = "{POLISH}"\n'
    for codec in ("utf-8", "utf-8-sig", "utf-16"):
        assert read_toml(write("c.toml", toml.encode(codec)))["out"] == POLISH
    with pytest.raises(GapsumError, match="line 2 is not UTF-8"):
        read_toml(write("c.toml", toml.encode("cp1250")))


@pytest.mark.parametrize(
    ("commands", "may_change"),
    [
        ("corpus,tokenizer train,shard,select,evaluate,factcheck,report,human export,human score", False),
        ("examples,pretrain,finetune,calibrate,sweep,summarize,baseline", True),
    ],
)
def test_every_command_that_reads_text_has_the_flag(commands, may_change):
    for command in commands.split(","):
        (spec,) = (spec for spec in setting_specs(load(command).settings) if spec.name == "encoding")
        assert spec.rules.may_change == may_change, command


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("select", POLISH),
        ("examples --splits=train", POLISH),
        ("baseline lead", POLISH),
        ("factcheck --model=words", POLISH),
        ("evaluate --json --language=pl", '"count": 1'),
    ],
)
def test_commands_fail_without_the_flag_and_read_the_file_with_it(write, capsys, command, expected):
    path = write("a.csv", f"document,prediction,reference\n{POLISH},Łódź,Łódź\n".encode("cp1250"))
    assert main([*command.split(), path]) == 2
    assert (
        "a.csv, line 2: the text is not valid UTF-8; name the file's encoding with --encoding"
        in capsys.readouterr().err
    )
    assert main([*command.split(), path, "--encoding=windows-1250"]) == 0
    assert expected in capsys.readouterr().out


def test_a_study_is_made_and_scored_from_files_in_a_code_page(write, tmp_path, capsys):
    system = write("system.csv", f"id,document,prediction,reference\n1,{POLISH},Łódź,duża\n".encode("cp1250"))
    study = tmp_path / "study"
    assert main(["human", "export", system, f"--out={study}", "--raters=1", "--encoding=cp1250"]) == 0
    sheet = study / "sheets/rater-1.csv"
    header, *rows = sheet.read_text("utf-8-sig").splitlines()
    assert POLISH in rows[0]
    sheet.write_bytes("\n".join([header, *(row.removesuffix('""') + "4" for row in rows)]).encode("cp1250"))
    assert main(["human", "score", str(study)]) == 2
    assert "--encoding" in capsys.readouterr().err
    assert main(["human", "score", str(study), "--json", "--encoding=cp1250"]) == 0
    assert json.loads(capsys.readouterr().out)["systems"]["system"]["mean"] == 4


def test_a_sweep_passes_the_flag_to_its_cells(write, tmp_path, capsys):
    rows = "".join(f"{POLISH} {n},Łódź {n}\n" for n in range(20))
    path = write("a.csv", f"document,summary\n{rows}".encode("cp1250"))
    flags = ["--init=scratch", "--preset=tiny", "--examples=0,10", "--seeds=0", "--encoding=windows-1250", "--dry-run"]
    assert main(["sweep", path, f"--out={tmp_path}/sweep", *flags]) == 0
    assert capsys.readouterr().out.count("--encoding=cp1250") == 2


def test_shards_from_a_code_page_equal_those_from_utf_8(write, tmp_path, small_tokenizer):
    table = "text\n" + "".join(f"Café number {n} is open. It serves crêpes.\n" for n in range(20))
    plain = make_shards(write("plain/a.csv", table.encode()), small_tokenizer, tmp_path / "a")
    path = write("western/a.csv", table.encode("cp1252"))
    named = make_shards(path, small_tokenizer, tmp_path / "b", encoding="cp1252")
    assert plain.counts["train"]["documents"] == 20
    assert named.counts == plain.counts
    with pytest.raises(GapsumError, match="encoding: cp1252 there, cp1250 now"):
        make_shards(path, small_tokenizer, tmp_path / "b", encoding="cp1250")
