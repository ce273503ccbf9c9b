import gzip
import json
import random

import brotli
import numpy as np
import pytest
import zstandard
from commands import gapsum
from prose import documents, write_jsonl
from shards import contents, in_this_process

from cluster.ray_data import inputs as job_inputs
from gapsum import GapsumError
from gapsum.records import find_files, read_records
from gapsum.text.sketches import word_hashes
from gapsum.text.words import words
from pretrain import CorpusSettings
from pretrain.corpora import job, runs, steps
from pretrain.corpora.c4 import apply_c4_rules
from pretrain.corpora.command import corpus_with_workers
from pretrain.corpora.overlap import OverlapIndex, build_overlap_index

ENGLISH = (
    "The council met on Tuesday to decide what should become of the old harbour, which has stood empty for years. "
    "Several neighbours asked for a park, while the owners of the café would rather see new houses there.\n"
    "After a long evening the members agreed to ask an engineer whether the walls are still safe to build on. "
    "Her report is expected before the summer, and a vote will follow soon after it has been read."
)
GERMAN = "Der Rat hat am Dienstag lange darüber gesprochen, was aus dem alten Hafen werden soll. " * 6
PAGE = "<html><body><nav><a href='/'>Home</a> <a href='/s'>Sport</a></nav><article>{}</article></body></html>"


def record(url, body, kind="response", status="200 OK", media="text/html; charset=iso-8859-1", more=""):
    if kind == "response":
        body = f"HTTP/1.1 {status}\r\nContent-Type: {media}\r\n{more}\r\n".encode() + body
    content = "application/http; msgtype=response" if kind == "response" else "text/plain"
    head = f"WARC/1.0\r\nWARC-Type: {kind}\r\nWARC-Target-URI: {url}\r\nWARC-Date: 2024-01-02T03:04:05Z\r\n"
    return f"{head}Content-Type: {content}\r\nContent-Length: {len(body)}\r\n\r\n".encode() + body + b"\r\n\r\n"


def html(text):
    return PAGE.format("".join(f"<p>{line}</p>" for line in text.split("\n"))).encode("latin-1")


def build(inputs, out, **settings):
    return corpus_with_workers(CorpusSettings(inputs=inputs, out=out, **settings), in_this_process)


def kept(folder):
    return [record.fields for file in find_files([str(folder)]) for record in read_records(file.path)]


def counts(manifest):
    return {rule: entry["count"] for rule, entry in manifest["removed"].items()}


def edited(text, share, rng):
    return " ".join("xyzzy" if rng.random() < share else word for word in text.split(" "))


def test_a_crawl_becomes_documents_in_c4s_fields(tmp_path):
    (crawl := tmp_path / "crawl-data/NEWS").mkdir(parents=True)
    records = [
        record("", b"software: test", "warcinfo"),
        record("<http://www.paper.example/a>", html(ENGLISH)),
        record("http://paper.example/zipped", gzip.compress(html(ENGLISH)), more="Content-Encoding: gzip\r\n"),
        record("http://paper.example/gone", html(ENGLISH), status="404 Not Found"),
        record("http://paper.example/p.png", b"\x89PNG", media="image/png"),
        record("http://paper.example/de", html(GERMAN)),
        record("http://paper.example/empty", b"<html></html>"),
        record("http://notpaper.example/", html(ENGLISH)),
    ]
    (crawl / "a.warc.gz").write_bytes(b"".join(map(gzip.compress, records)))
    (crawl / "b.warc.wet").write_bytes(
        record("http://paper.example/t", ENGLISH[:110].encode(), "conversion").replace(b"\r", b"")
    )
    (domains := tmp_path / "domains.txt").write_text("# Ours\nhttps://www.Paper.example/\n")
    manifest = build(crawl, tmp_path / "out", domains=domains)
    expected = {"text": ENGLISH, "timestamp": "2024-01-02T03:04:05Z", "url": "http://www.paper.example/a"}
    assert kept(tmp_path / "out") == [expected]
    rules = ["exact duplicate", "HTTP status", "not HTML", "language", "no text", "domain", "too short"]
    assert counts(manifest) == dict.fromkeys(rules, 1) and manifest["pages"] == 8
    assert manifest["removed"]["exact duplicate"]["examples"][0]["original"]["url"] == expected["url"]
    (crawl / "warc.paths.gz").write_bytes(gzip.compress(b"crawl-data/NEWS/a.warc.gz\ncrawl-data/NEWS/b.warc.wet\n"))
    assert build(crawl / "warc.paths.gz", tmp_path / "listed", domains=domains) == manifest
    (crawl / "own.paths").write_text("a.warc.gz\nb.warc.wet\n")  # The folders above it do not matter.
    assert build(crawl / "own.paths", tmp_path / "own", domains=domains) == manifest


@pytest.mark.parametrize("name", ["a.warc", "a.warc.gz"])
@pytest.mark.parametrize("lost", [30, 300, 700])
def test_a_cut_off_archive_is_an_error(tmp_path, name, lost):
    data = record("http://a.example/", html(ENGLISH)) + record("http://b.example/", html(GERMAN))
    data = gzip.compress(data, 0) if name.endswith("gz") else data
    (path := tmp_path / name).write_bytes(data[:-lost])
    with pytest.raises(GapsumError, match=f"{path} is cut off"):
        build(path, tmp_path / "out")


@pytest.mark.parametrize(
    ("header", "encode"),
    [
        ("Content-Encoding: UTF-8", bytes),
        ("Content-Encoding: gzip", bytes),
        ("Content-Encoding: br", brotli.compress),
        ("Content-Encoding: zstd", zstandard.compress),
        ("Transfer-Encoding: chunked", bytes),
        ("Transfer-Encoding: chunked", lambda body: b"ff\r\n%b\r\nfff\r\n%b" % (body[:255], body[255:])),
    ],
)
def test_a_body_is_read_whether_or_not_its_headers_are_true(tmp_path, header, encode):
    (path := tmp_path / "a.warc").write_bytes(record("http://a.example/", encode(html(ENGLISH)), more=f"{header}\r\n"))
    build(path, tmp_path / "out")
    assert [row["text"] for row in kept(tmp_path / "out")] == [ENGLISH]


def test_a_cut_off_file_can_be_replaced_and_the_rest_is_kept(planted, many_parts, tmp_path, monkeypatch):
    (first, second), whole = planted[0], planted[0][1].read_bytes()
    (second := second.with_suffix(".jsonl.gz")).write_bytes(gzip.compress(whole)[:-3000])
    with pytest.raises(GapsumError, match="cut off"):
        build([first, second], tmp_path / "out", language="any")
    second.write_bytes(gzip.compress(whole))
    read, original = [], steps.read_pages
    monkeypatch.setattr(steps, "read_pages", lambda path, *rest: read.append(path) or original(path, *rest))
    assert build([first, second], tmp_path / "out", language="any")["pages"] == 180 and read == [str(second)]
    assert [row["text"] for row in kept(tmp_path / "out")] == planted[1]


def test_c4s_rules():
    noise = (
        "Menu\nToo short to keep.\nPlease enable JavaScript to view this page.\nRead our privacy policy before you go."
    )
    assert apply_c4_rules(f"{noise}\n{ENGLISH}[1]\nA line of many words with no end", "en") == (ENGLISH, None)
    assert apply_c4_rules(f"{ENGLISH}\nLorem ipsum dolor sit amet.", "en")[1] == "C4: lorem ipsum"
    assert apply_c4_rules(f"{ENGLISH}\nThe code is f() {{ return 1 }} here.", "en")[1] == "C4: curly bracket"
    assert apply_c4_rules(ENGLISH.split("\n")[0], "en")[1] == "C4: too few sentences"


@pytest.fixture
def many_parts(monkeypatch):
    monkeypatch.setattr(job_inputs, "_MIN_BATCH_BYTES", 8000)
    monkeypatch.setattr(job, "RUNS_MERGED_AT_ONCE", 3)
    monkeypatch.setattr(runs, "BLOCK_PAIRS", 32)
    monkeypatch.setattr(steps, "_COPIES_AT_ONCE", 50)


@pytest.fixture
def planted(tmp_path):
    rng = random.Random(0)
    texts = [text for text in documents(400, most_sentences=40) if len(text) > 1000][:120]
    copies = [text.upper() for text in texts[:30]] + [edited(text, 0.01, rng) + " More." for text in texts[30:60]]
    rng.shuffle(copies)
    files = [
        write_jsonl(tmp_path / f"{n}.jsonl", [{"text": it} for it in part]) for n, part in enumerate([texts, copies])
    ]
    return files, texts


def test_copies_in_other_files_are_removed_and_the_first_stays(planted, many_parts, tmp_path):
    manifest = build(planted[0], tmp_path / "out", language="any")
    assert [row["text"] for row in kept(tmp_path / "out")] == planted[1]
    assert counts(manifest) == {"exact duplicate": 30, "near duplicate": 30} and len(manifest["files"]) > 10
    assert build(planted[0], tmp_path / "all", language="any", keep_duplicates=True)["documents"] == 180


def test_merging_equals_a_dictionary(tmp_path, many_parts):
    rng, lowest, paths = np.random.default_rng(0), {}, []
    for number, size in enumerate([0, 1, 300, 1000]):
        keys = np.sort(rng.choice(1500, size, replace=False)).astype(np.uint64) + np.uint64(2**63)
        pairs = np.column_stack([keys, rng.integers(2**62, size=size).astype(np.uint64)])
        (tmp_path / str(number)).write_bytes(runs.as_bytes(pairs))
        paths.append(str(tmp_path / str(number)))
        for key, value in pairs.tolist():
            lowest[key] = min(value, lowest.get(key, value))
    blocks = list(runs.merge(paths))
    assert [tuple(pair) for firsts, _ in blocks for pair in firsts.tolist()] == sorted(lowest.items())
    assert sum(len(others) for _, others in blocks) == 1301 - len(lowest)
    assert max(len(firsts) for firsts, _ in blocks) <= 3 * 48


def test_a_job_that_breaks_off_anywhere_continues_to_the_same_bytes(planted, many_parts, tmp_path, monkeypatch):
    build(planted[0], tmp_path / "whole", language="any")
    done, original = [], steps.CorpusWorker.__call__

    def work(worker, step):
        if len(done) == limit:
            raise KeyboardInterrupt
        done.append(step.name)
        return original(worker, step)

    monkeypatch.setattr(steps.CorpusWorker, "__call__", work)
    for limit in range(7, 1000, 7):  # noqa: B007
        try:
            build(planted[0], tmp_path / "out", language="any")
            break
        except KeyboardInterrupt:
            with pytest.raises(GapsumError, match="not finished"):
                find_files([str(tmp_path / "out")])
    assert len(done) == len(set(done)) > 60 and contents(tmp_path / "out") == contents(tmp_path / "whole")
    with pytest.raises(GapsumError, match="min_words: 50 there"):
        build(planted[0], tmp_path / "out", language="any", min_words=3)
    with pytest.raises(GapsumError, match="other input"):
        build(planted[0][:1], tmp_path / "out", language="any")


def test_on_ray_held_out_documents_and_bad_words_are_removed(planted, tmp_path):
    (files, texts), data = planted, tmp_path / "labelled"
    data.mkdir()
    splits = {"train": (texts[100], "x"), "validation": (texts[101][:500], "x"), "test": ("Other.", texts[102][:200])}
    for split, (document, summary) in splits.items():
        write_jsonl(data / f"{split}.jsonl", [{"document": document, "summary": summary}])
    (tmp_path / "bad.txt").write_text(" ".join(texts[103].split()[20:25]).upper())
    (tmp_path / "pretrain.py").write_text("raise SystemExit('this is the script of a user')")
    given = ["--language=any", "--exclude=labelled", "--bad-words=bad.txt", "--workers=2"]
    said = gapsum("corpus", *files, "--out=out", *given, cwd=tmp_path).stdout
    assert [row["text"] for row in kept(tmp_path / "out")] == texts[:101] + texts[104:]
    assert "2  overlaps an excluded data set" in said and "1  bad words" in said


def test_a_short_held_out_text_removes_only_the_documents_that_are_the_same():
    held_out = ["Call me today.", "Please send the signed contract back to our office by Friday noon."]
    overlaps = OverlapIndex(build_overlap_index(held_out))
    found = [overlaps(word_hashes(words(text))) for text in held_out for text in (text.upper(), f"{text} {ENGLISH}")]
    assert found == [True, False, True, False]


def test_nothing_left_is_an_error_that_frees_the_folder(planted, tmp_path):
    with pytest.raises(GapsumError, match=r"No document is left of 180 pages \(too short: 180\)"):
        build(planted[0], tmp_path / "out", language="any", min_words=10_000)
    assert build(planted[0], tmp_path / "out", language="any")["documents"] == 120


@pytest.mark.realdata
def test_the_real_crawl_samples_are_read(real_data, tmp_path):
    folder = real_data / "commoncrawl"
    manifest = build([str(folder / "*warc*")], tmp_path / "out", language="any", min_words=1, keep_duplicates=True)
    # Whirlwind three times, cc_net, and Dolma with two notes of wget.
    assert manifest["pages"] == 3 + 3 + 15 + 2 and manifest["documents"] >= 18
    assert not any("</" in row["text"][:200] for row in kept(tmp_path / "out"))
    assert json.loads((tmp_path / "out/manifest.json").read_text()) == manifest
