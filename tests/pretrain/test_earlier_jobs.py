"""Corpus and shard jobs that an earlier release began. The judge is a fresh job on the same input.

The earlier release is played by today's code with a reader that loses every second document of some files, after
which the job's record is put into that release's form. tests/compat has folders that the releases really wrote.
"""

import contextlib
import gzip
import itertools
import json
import shutil

import pytest
from prose import documents, write_corpus, write_jsonl
from shards import contents, in_this_process, make_shards

from cluster.ray_data.job_record import JobRecord
from gapsum import GapsumError
from gapsum.cli import main
from gapsum.io import migrations, storage
from gapsum.records import read_documents
from pretrain import CorpusSettings
from pretrain.corpora import pages
from pretrain.corpora.command import corpus_with_workers
from pretrain.corpora.job import CorpusJob
from pretrain.sharding import sources
from pretrain.sharding.job import ShardJob

RELEASES = ["98635b6", "309393c"]
MAIL = "From: a@b.org\nTo: c@d.org\nSubject: Note\nMessage-ID: <1@b.org>\n\n" + documents(1, seed=9)[0]


def lines(count, seed):
    return [text.replace("\n", " ") for text in documents(count, seed)]


class Job:
    """Runs `gapsum shard` or `gapsum corpus` on a folder in which each file is a group of its own."""

    def __init__(self, command, root, tokenizer):
        self.is_corpus, self.tokenizer = command == "corpus", tokenizer
        self.kind = CorpusJob if self.is_corpus else ShardJob
        self.inputs, self.out, self.root = root / "inputs", root / "out", root
        self.inputs.mkdir()
        write_corpus(self.inputs / "a.jsonl", 60, seed=1)
        (self.inputs / "b.csv").write_text("\n".join(["text", *lines(60, seed=2)]))
        self.files_read = []

    def run(self, out=None, misread=(), **settings):
        def read(path, *arguments, **options):
            name = path.rpartition("/")[2]
            self.files_read.append(name)
            return itertools.islice(read_documents(path, *arguments, **options), 0, None, 2 if name in misread else 1)

        self.files_read.clear()
        out = out or self.out
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("cluster.ray_data.inputs._MIN_BATCH_BYTES", 5000)
            patch.setattr("pretrain.corpora.command._check_first_page", lambda *_: None)
            patch.setattr(pages if self.is_corpus else sources, "read_documents", read)
            if self.is_corpus:
                # Only an English job keeps an earlier release's work, so the made-up prose passes for English.
                patch.setattr("pretrain.corpora.rules.likeliest_label", lambda _: "en")
                settings = {"min_words": 1} | settings
                corpus_with_workers(CorpusSettings(inputs=self.inputs, out=out, **settings), in_this_process)
            else:
                make_shards(self.inputs, self.tokenizer, out, **settings)

    def begin_as(self, release, misread=("b.csv",), finished=False, **settings):
        with pytest.MonkeyPatch.context() as patch, contextlib.suppress(KeyboardInterrupt):
            if not finished:
                patch.setattr(self.kind, "_finish", interrupt)
            self.run(misread=misread, **settings)
        path = self.out / self.kind.RECORD_FILE
        record = json.loads(path.read_text())
        del record["valid_files_pattern"], record["skipped_files_pattern"]
        record.pop("valid_text_column", None)
        record["settings"].pop("encoding", None)
        if release == "309393c":
            record |= {"format_version": 2, "reading": 2}
            record["settings"]["text_rules"] = 2
        else:
            record["format_version"] = 1
            if self.is_corpus:
                del record["sample_bytes"]
        path.write_text(json.dumps(record))

    def forget_last_batch(self, group):
        """Leaves the group half finished."""
        if self.is_corpus:
            sorted(self.out.glob(f".unfinished-corpus/part-{group:05d}-?????.json"))[-1].unlink()
        else:
            sorted(self.out.glob(f"job/tars/train-{group:05d}-*.json"))[-1].unlink()

    def assert_as_fresh(self, **settings):
        if not (self.root / "fresh").exists():
            self.run(self.root / "fresh", **settings)
        continued, fresh = contents(self.out), contents(self.root / "fresh")
        for files in (continued, fresh):  # A continued job hashes as much of each file as it did when it began.
            del files[self.kind.RECORD_FILE]
        assert continued == fresh


def interrupt(*_):
    raise KeyboardInterrupt


@pytest.fixture(params=["shard", "corpus"])
def job(request, tmp_path, small_tokenizer):
    return Job(request.param, tmp_path, small_tokenizer)


only_shards = pytest.mark.parametrize("job", ["shard"], indirect=True)
only_corpus = pytest.mark.parametrize("job", ["corpus"], indirect=True)


@pytest.mark.parametrize("release", RELEASES)
def test_tables_are_read_again_and_valid_work_is_kept(job, release, capsys):
    job.begin_as(release)
    capsys.readouterr()
    job.run()
    # The first release cleaned pages by other rules for words and sentences.
    assert job.files_read == (["a.jsonl", "b.csv"] if release == "98635b6" and job.is_corpus else ["b.csv"])
    assert capsys.readouterr().err.count("read again") == 1
    job.assert_as_fresh()


@only_corpus
def test_pages_that_may_not_be_english_are_all_cleaned_again(job):
    job.begin_as("309393c", language="any")
    job.run(language="any")
    assert job.files_read == ["a.jsonl", "b.csv"]
    job.assert_as_fresh(language="any")


def test_finished_files_like_those_of_c4_keep_their_work(job, capsys):
    (job.inputs / "b.csv").unlink()
    for seed, name in enumerate(["b.json.gz", "c.json.gz"], 2):
        plain = write_corpus(job.root / "plain.jsonl", 200, seed=seed)
        (job.inputs / name).write_bytes(gzip.compress(plain.read_bytes()))
    job.begin_as("309393c")
    begun = shutil.copytree(job.out, job.root / "begun")
    job.run()
    assert job.files_read == [] and "read again" not in capsys.readouterr().err
    job.assert_as_fresh()

    shutil.rmtree(job.out)
    shutil.copytree(begun, job.out)
    job.forget_last_batch(group=2)
    job.run()
    assert job.files_read == ["c.json.gz"] and "read again" not in capsys.readouterr().err
    job.assert_as_fresh()


def test_a_half_finished_file_whose_encoding_was_guessed_loses_and_doubles_nothing(job):
    """Without its first record, which is not UTF-8, the file's batches end at other documents."""
    (job.inputs / "b.csv").unlink()
    texts = ["They met at the café by the harbour. " * 40, *lines(199, seed=2)]
    records = [json.dumps({"text": text}, ensure_ascii=False) for text in texts]
    (job.inputs / "b.jsonl").write_text("\n".join(records), encoding="cp1252")
    job.begin_as("309393c", encoding="windows-1252")
    job.forget_last_batch(group=1)
    job.run()
    assert job.files_read == ["b.jsonl"]
    job.assert_as_fresh()


@only_shards
def test_the_first_releases_tars_are_kept_if_the_column_was_named(job):
    job.begin_as("98635b6", text_field="text")
    job.run(text_field="text")
    assert job.files_read == ["b.csv"]
    job.assert_as_fresh(text_field="text")


@only_shards
@pytest.mark.parametrize(("release", "misread"), [("98635b6", ["b.csv", "c.jsonl"]), ("309393c", ["b.csv"])])
def test_a_column_that_was_chosen_by_its_name_alone_is_chosen_again(job, release, misread):
    write_jsonl(job.inputs / "c.jsonl", ({"description": "Blurb.", "story": text} for text in lines(60, seed=3)))
    job.begin_as(release, misread)
    job.run()
    assert job.files_read == misread
    job.assert_as_fresh()


@pytest.mark.parametrize("finished", [False, True])
@pytest.mark.parametrize(
    ("release", "name"), [("98635b6", "c.eml"), ("98635b6", "cur/1."), ("309393c", "cur/1717401600.M1P2.host")]
)
def test_mail_that_was_passed_over_joins_only_an_unfinished_job(job, release, name, finished):
    job.begin_as(release, finished=finished)
    before = contents(job.out)
    (job.inputs / "cur").mkdir()
    (job.inputs / name).write_text(MAIL)
    job.run()
    if finished:
        assert contents(job.out) == before
    else:
        assert name.rpartition("/")[2] in job.files_read
        job.assert_as_fresh()


def test_mail_that_the_release_would_have_found_is_other_input(job):
    job.begin_as("309393c")
    (job.inputs / "c.eml").write_text(MAIL)
    with pytest.raises(GapsumError, match=r"c\.eml is new"):
        job.run()


@pytest.mark.parametrize("settings", [{"encoding": "windows-1252"}, {}])
def test_a_guessed_encoding_is_named_or_costs_the_records_that_it_costs_a_fresh_job(job, settings):
    table = "\n".join(["text", *lines(199, seed=2), "They met at the café by the harbour."])
    (job.inputs / "b.csv").write_text(table, encoding="cp1252")
    job.begin_as("309393c", encoding="windows-1252")
    job.run(**settings)
    assert job.files_read == (["a.jsonl", "b.csv"] if settings else ["b.csv"])
    assert (job.out / "rejected.jsonl").read_text().count("--encoding") == (0 if settings else 1)
    job.assert_as_fresh(**settings)


def test_the_encoding_may_still_be_named_after_a_guessed_file_has_stopped_the_job(job):
    (job.inputs / "b.csv").write_text("\n".join(["text", *lines(60, seed=2), "A café."]), encoding="cp1252")
    job.begin_as("309393c", encoding="windows-1252")
    with pytest.raises(GapsumError, match=r"b\.csv.*--encoding"):
        job.run()
    job.run(encoding="windows-1252")
    job.assert_as_fresh(encoding="windows-1252")


def test_the_encoding_of_todays_job_may_change_only_after_bad_input(job, monkeypatch):
    def stop_with(error):
        def fail(*_):
            raise error

        with monkeypatch.context() as patch, pytest.raises(type(error)):
            work = job.kind._work
            patch.setattr(job.kind, "_work", lambda *arguments: fail(work(*arguments)))
            job.run(misread=["b.csv"])

    stop_with(KeyboardInterrupt())
    with pytest.raises(GapsumError, match=r"encoding: .* there"):
        job.run(encoding="windows-1250")
    stop_with(GapsumError("b.csv is not UTF-8."))
    job.run(encoding="windows-1250")
    job.assert_as_fresh(encoding="windows-1250")


@only_corpus
def test_the_overlap_index_and_the_bad_words_of_the_first_release_are_not_used(job):
    bad_words = job.root / "bad.txt"
    bad_words.write_text("ข้าวผัด")
    job.begin_as("98635b6", bad_words=bad_words)
    record = json.loads((job.out / ".job.json").read_text())
    record["settings"]["bad_words"] = "by character"
    (job.out / ".job.json").write_text(json.dumps(record))
    (job.out / ".unfinished-corpus/overlap.index").write_text("not today's")
    job.run(bad_words=bad_words)
    job.assert_as_fresh(bad_words=bad_words)


def test_a_kill_at_any_point_of_the_upgrade_loses_nothing(job, monkeypatch):
    job.begin_as("309393c")
    begun = shutil.copytree(job.out, job.root / "begun")
    remove = storage.remove
    for limit in itertools.count(0, 2):
        removals = itertools.count()

        def remove_until_killed(path, removals=removals, limit=limit):
            if not path.endswith(".owner.json") and not storage.is_partial_file(path) and next(removals) >= limit:
                raise KeyboardInterrupt
            remove(path)

        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(storage, "remove", remove_until_killed)
            patch.setattr(job.kind, "_work", interrupt)
            job.run()
        version = json.loads((job.out / job.kind.RECORD_FILE).read_text())["format_version"]
        is_upgraded = version == job.kind.FORMAT.version
        job.run()
        assert job.files_read == ["b.csv"]
        job.assert_as_fresh()
        if is_upgraded:
            break
        shutil.rmtree(job.out)
        shutil.copytree(begun, job.out)
    assert limit > 4


@only_shards
@pytest.mark.parametrize("release", RELEASES)
def test_a_repair_reads_only_the_damaged_groups_and_a_table_as_a_whole(job, release):
    job.begin_as(release, finished=True)
    before = contents(job.out, job=False)
    (job.out / "train-00000-00001.tar").unlink()
    job.run()
    assert job.files_read == ["a.jsonl"] and contents(job.out, job=False) == before

    table_tar = job.out / "train-00001-00001.tar"
    table_tar.write_bytes(table_tar.read_bytes()[::-1])
    assert main(["verify", str(job.out)]) == 2
    job.run()
    assert job.files_read == ["b.csv"] and main(["verify", str(job.out)]) == 0
    job.run(job.root / "fresh")
    assert contents(job.out, job=False) == contents(job.root / "fresh", job=False)


@pytest.mark.parametrize(
    ("path", "with_utf_8", "with_another_encoding"),
    [
        ("/data/a.warc.wet.gz", True, True),
        ("https://host/a.parquet?signature=1", True, True),
        ("/data/c4-train.00000-of-01024.json.gz", True, False),
        ("/data/A.JSONL", True, False),
        ("/data/a.json", False, False),
        ("/data/a.jsonl/b.csv.gz", False, False),
        ("/data/a.txt", False, False),
        ("/data/crawl", False, False),
    ],
)
def test_a_files_name_says_whether_its_work_is_valid(path, with_utf_8, with_another_encoding):
    stored = {"format_version": 2, "reading": 2, "settings": {"text_field": None}}
    migrations.migrate_shard_job(stored)
    del stored["format_version"]
    record = JobRecord(stamps=[], sample_bytes=1, group_lengths=[], batch_bytes=1, **stored)
    assert record.is_read_the_same(path, "utf-8") == with_utf_8
    assert record.is_read_the_same(path, "windows-1252") == with_another_encoding
