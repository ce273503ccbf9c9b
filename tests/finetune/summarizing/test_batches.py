"""`summarize --out`, its inputs and its pipes. The judge is `Summarizer` on the same texts."""

import contextlib
import json
import shutil
import signal
import subprocess
import sys
import threading

import pytest
from commands import GAPSUM
from prose import write_jsonl
from s3_server import s3_server
from small_models import TEXTS, rows_in

from finetune import Summarizer, SummarizeSettings, summarize
from finetune.summarizing.backends.base import Backend
from finetune.summarizing.backends.seq2seq import Seq2SeqBackend
from finetune.summarizing.batch.output import SummariesFile
from gapsum.cli import main
from gapsum.io import storage
from gapsum.runtime.batching import batches_on_arrival

RECORDS = [{"key": f"k{number}", "text": text, "tags": [number]} for number, text in enumerate(TEXTS)]


@pytest.fixture(scope="module")
def expected(pegasus):
    return Summarizer(pegasus)(TEXTS)


@pytest.fixture
def run(pegasus, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(Backend.documents_per_batch, "cpu", 2)
    write_jsonl(tmp_path / "in.jsonl", RECORDS)

    def messages(*arguments, expect=0, out="out.jsonl"):
        code = main(["summarize", str(pegasus), *map(str, arguments), f"--out={out}"])
        printed, said = capfd.readouterr()
        assert (code, printed) == (expect, ""), said
        return said

    return messages


def test_rows_name_their_file_and_carry_ids_and_columns(run, tmp_path, expected):
    (tmp_path / "notes/old").mkdir(parents=True)
    (tmp_path / "notes/a.txt").write_text(TEXTS[0])
    (tmp_path / "notes/old/b.txt").write_text(TEXTS[1])
    (tmp_path / "notes/binary.txt").write_bytes(bytes(range(9)) * 9)
    for _ in range(2):  # The second time, its own files lie among the input.
        run("notes", out="notes/out.jsonl")
        assert [(row["id"], row["file"], row["prediction"]) for row in rows_in(tmp_path / "notes/out.jsonl")] == [
            ("a.txt", "notes/a.txt", expected[0]),
            ("old/b.txt", "notes/old/b.txt", expected[1]),
        ]
    assert "is not text" in rows_in(tmp_path / "notes/out.jsonl.job/rejected.jsonl")[0]["reason"]
    assert "Continuing after row 2" in run("notes", "in.jsonl", out="notes/out.jsonl")
    (tmp_path / "more.csv").write_text(f"Key,text,Tags,file\nc,{TEXTS[2]},x,mine\n")
    run("more.csv", "in.jsonl", "--id-field=key", "--keep=Tags,file")
    first, *others = rows_in(tmp_path / "out.jsonl")
    origin = {"file": "more.csv", "line": 2, "Tags": "x", "input_file": "mine"}
    written = {"prediction": expected[2], "share_read": 1, "hit_length_limit": True}
    assert first == {"id": "c", "document": TEXTS[2], **written, **origin}
    assert [(row["id"], row["line"], row["Tags"]) for row in others] == [(f"k{n}", n + 1, [n]) for n in range(9)]


def test_the_file_is_continued_from_any_byte_and_with_more_input(run, tmp_path, expected, capfd):
    run("in.jsonl")
    whole = (out := tmp_path / "out.jsonl").read_bytes()
    assert [row["prediction"] for row in rows_in(out)] == expected
    assert "Decoding" not in run("in.jsonl")  # It needed no model.
    for size in (0, 5, whole.index(b"\n") + 1, len(whole) // 2, len(whole) - 1):
        out.write_bytes(whole[:size])
        run("in.jsonl")
        assert out.read_bytes() == whole
    assert "Continuing after row 9" in run("in.jsonl", "in.jsonl")
    assert [row["prediction"] for row in rows_in(out)] == expected * 2
    assert main(["status", "out.jsonl", "--json"]) == 0
    assert json.loads(capfd.readouterr().out)[0]["state"] == "finished"


def test_rows_that_came_before_their_turn_are_not_made_again(run, tmp_path):
    run("in.jsonl")
    lines = (out := tmp_path / "out.jsonl").read_bytes().splitlines(keepends=True)
    marked = [json.dumps(json.loads(line) | {"prediction": "paid"}).encode() + b"\n" for line in lines]
    out.write_bytes(lines[0] + marked[1] + marked[2][:9])
    for first, end in ((1, 3), (4, 6), (6, 7)):  # The kill came while the first was being appended.
        storage.write_bytes(f"{out}.job/parts/{first}-{end}.jsonl", b"".join(marked[first:end]))
    run("in.jsonl")
    assert out.read_bytes() == b"".join(marked[n] if n in (1, 2, 4, 5, 6) else lines[n] for n in range(9))


def test_rows_in_any_order_end_in_order_on_a_disk_and_on_a_store(tmp_path):
    with s3_server() as s3:
        for path in (str(tmp_path / "out.jsonl"), f"{s3.new_bucket()}/out.jsonl"):
            (output := SummariesFile(path, {})).begin()
            for number in (2, 0, 3, 1):
                output.add(number, number + 1, b'{"id": %d}\n' % number, 1.0)
            output.finish()
            assert [row["id"] for row in output.stored_rows()] == [0, 1, 2, 3]
            assert not storage.list_names(f"{path}.job/parts")
            (output := SummariesFile(path, {})).begin()
            output.rewrite(1, [b'{"id": null}\n', b'{"id": 3}\n'])
            output.add(3, 4, b'{"id": 4}\n', 1.0)
            output.add(1, 2, b'{"id": 2}\n', 1.0)
            output.finish()
            assert [row["id"] for row in output.stored_rows()] == [0, 2, 3, 4]


def test_a_skipped_row_in_another_encoding_is_named_with_the_flag(run, tmp_path):
    (tmp_path / "in.csv").write_bytes("text\nBado kila.\nŁódź kila.\n".encode("cp1250"))
    warning = run("in.csv").partition("Bad records skipped: 1.")[2]
    assert "in.csv, line 3" in warning and "--encoding" in warning


def test_bad_records_are_set_aside_once_with_their_reasons(run, tmp_path, expected):
    lines = ['{"text": "cut', json.dumps({"text": TEXTS[0]}), '{"other": 1}', json.dumps({"text": TEXTS[1]})]
    (tmp_path / "in.jsonl").write_text("\n".join(lines))
    for _ in range(2):
        assert "Bad records skipped: 2" in run("in.jsonl")
    rows, (broken, bare) = rows_in(tmp_path / "out.jsonl"), rows_in(tmp_path / "out.jsonl.job/rejected.jsonl")
    assert [(row["id"], row["prediction"]) for row in rows] == [("2", expected[0]), ("4", expected[1])]
    assert (broken["line"], bare["line"]) == (1, 3)
    assert "not valid JSON" in broken["reason"] and "no column" in bare["reason"]


@pytest.mark.parametrize(("records", "in_parts"), [(1, False), (0, False), (3, True)])
def test_a_rejected_record_may_be_mended_or_removed(run, tmp_path, records, in_parts):
    mended = [json.dumps({"text": TEXTS[8]})] * records
    good, out = [json.dumps({"text": text}) for text in TEXTS[:6]], tmp_path / "out.jsonl"
    (tmp_path / "in.jsonl").write_text("\n".join([*good[:2], '{"text": "cut', *good[2:5]]))
    run("in.jsonl")
    paid = [json.dumps(row | {"prediction": "paid"}).encode() + b"\n" for row in rows_in(out)]
    out.write_bytes(b"".join(paid[:1] if in_parts else paid))
    out.chmod(0o600)
    if in_parts:
        storage.write_bytes(f"{out}.job/parts/1-5.jsonl", b"".join(paid[1:]))
    (tmp_path / "in.jsonl").write_text("\n".join([*good[:2], *mended, *good[2:]]))
    run("in.jsonl")
    run("in.jsonl", out="fresh.jsonl")
    fresh = rows_in(tmp_path / "fresh.jsonl")
    assert rows_in(out) == [row | {"prediction": "paid"} if row["document"] in TEXTS[:5] else row for row in fresh]
    assert not rows_in(tmp_path / "out.jsonl.job/rejected.jsonl") and out.stat().st_mode & 0o777 == 0o600


def test_a_stop_among_mended_records_loses_none_of_their_summaries(run, tmp_path, expected, monkeypatch):
    write_jsonl(tmp_path / "few.jsonl", RECORDS[::4])
    run("few.jsonl", "--id-field=key")
    summaries, asked = Seq2SeqBackend.summarize, []

    def stopping_at_the_second_batch(backend, documents, settings):
        asked.append(documents)
        if len(asked) == 2:
            signal.raise_signal(signal.SIGTERM)
        return summaries(backend, documents, settings)

    monkeypatch.setattr(Seq2SeqBackend, "summarize", stopping_at_the_second_batch)
    run("in.jsonl", "--id-field=key", expect=75)
    run("in.jsonl", "--id-field=key")
    assert [row["prediction"] for row in rows_in(tmp_path / "out.jsonl")] == expected
    assert asked == [TEXTS[1:3], TEXTS[3:4], TEXTS[3:4], TEXTS[5:7], TEXTS[7:8]]


@pytest.mark.parametrize(
    ("change", "named"), [({"summary": "New."}, "reference"), ({"summary": ""}, "reference"), ({"tags": []}, "tags")]
)
def test_a_changed_reference_or_kept_column_is_refused(run, tmp_path, change, named):
    labelled = [record | {"summary": "Old."} for record in RECORDS[:3]]
    write_jsonl(tmp_path / "in.jsonl", labelled)
    run("in.jsonl", "--keep=tags")
    before = (tmp_path / "out.jsonl").read_bytes()
    write_jsonl(tmp_path / "in.jsonl", [labelled[0], labelled[1] | change, labelled[2]])
    assert f"has another '{named}' for it (in.jsonl, id 2)" in run("in.jsonl", "--keep=tags", expect=2)
    assert (tmp_path / "out.jsonl").read_bytes() == before


def test_what_would_mix_or_lose_rows_is_refused(run, tmp_path):
    run("in.jsonl")
    before = (tmp_path / "out.jsonl").read_bytes()
    shutil.copy("in.jsonl", "mine.jsonl")
    write_jsonl(tmp_path / "other.jsonl", RECORDS[:2] + RECORDS[3:])
    for arguments, out, cause in (
        (["in.jsonl", "--beams=2"], "out.jsonl", "beams: not set there, 2 now"),
        (["other.jsonl"], "out.jsonl", "other input: its row 3"),
        (["in.jsonl"], "in.jsonl", "is an input"),
        (["in.jsonl"], "mine.jsonl", "not known as this command's output"),
        (["in.jsonl", "typo.jsonl"], "new.jsonl", "typo.jsonl"),
        (["in.jsonl"], "new.csv", "must end in .jsonl"),
        (["in.jsonl", "--keep=tag"], "new.jsonl", "--keep names 'tag'"),
        (["in.jsonl", "--id-field=kex"], "new.jsonl", "no value in 'kex'"),
        (["in.jsonl", "--document-field=body"], "new.jsonl", "no column 'body'"),
        (["in.jsonl", "--prompt=Shorten"], "new.jsonl", "--prefix"),
    ):
        assert cause in run(*arguments, out=out, expect=2)
    assert (tmp_path / "out.jsonl").read_bytes() == before and not list(tmp_path.glob("new*"))
    assert rows_in(tmp_path / "in.jsonl") == rows_in(tmp_path / "mine.jsonl") == RECORDS


def test_a_stop_while_the_model_loads_is_no_bad_input(run, monkeypatch):
    def load(_):
        with contextlib.suppress(Exception):
            signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(Seq2SeqBackend, "load", load)
    assert "The same command continues" in run("in.jsonl", expect=75)


def test_an_answer_that_comes_after_the_job_has_ended_is_not_written(tmp_path):
    (output := SummariesFile(str(tmp_path / "out.jsonl"), {})).begin()
    output.close()
    output.add(0, 1, b"{}\n", 1.0)
    assert not rows_in(tmp_path / "out.jsonl")


def test_the_function_writes_the_file_and_gives_its_rows(pegasus, tmp_path, expected):
    rows = summarize(SummarizeSettings(model=pegasus, file=RECORDS, out=tmp_path / "out.jsonl"))
    assert [row["prediction"] for row in rows_in(tmp_path / "out.jsonl")] == expected
    assert list(rows) == rows_in(tmp_path / "out.jsonl")


def test_a_pipe_is_answered_record_by_record_and_may_be_left_open(pegasus, expected):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([*GAPSUM, "summarize", pegasus, "-"], text=True, **pipes) as process:
        (deadline := threading.Timer(200, process.kill)).start()
        try:
            for record, summary in zip(RECORDS[1:4], expected[1:], strict=False):
                record = record | {"source": "web"}  # A second column that could be the text.
                print(json.dumps(record), file=process.stdin, flush=True)
                assert json.loads(process.stdout.readline())["prediction"] == summary
            process.stdout.close()
            print(json.dumps(record), file=process.stdin, flush=True)
            assert process.wait() == 141, process.stderr.read()
        finally:
            deadline.cancel()


@pytest.mark.parametrize(
    "text", ['text,id\r\n"a\r\nb",1\r\n', '{"text": ["a", "b"], "id": [1, 2]}', '\ufeff{"text": "a"}\r\n']
)
def test_a_pipe_is_read_as_the_same_file_is(text, pegasus, tmp_path, monkeypatch):
    (path := tmp_path / "in").write_bytes(text.encode())

    def documents(file):
        return [row["document"] for row in summarize(SummarizeSettings(model=pegasus, file=file))]

    with subprocess.Popen(["cat", path], stdout=subprocess.PIPE, text=True) as writer:
        monkeypatch.setattr(sys, "stdin", writer.stdout)
        assert documents("-") == documents(path) != []


def test_what_arrived_before_an_error_is_given_first():
    def items():
        yield from range(5)
        raise KeyError

    seen = []
    with pytest.raises(KeyError):
        for batch in batches_on_arrival(items(), 2):
            assert len(batch) <= 2
            seen += batch
    assert seen == [0, 1, 2, 3, 4]
