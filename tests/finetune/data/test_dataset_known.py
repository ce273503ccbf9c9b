"""The paper's 12 sets: from their authors' files, and from an imitation of the hub."""

import hashlib
import http.server
import io
import json
import os
import subprocess
import sys
import threading
import urllib.parse

import pyarrow
import pyarrow.parquet
import pytest
from real_sets import SAMPLES, UNLABELLED

from finetune.data.dataset import InputSettings, check_dataset, load_dataset
from finetune.data.documents import read_labelled
from gapsum.labelled.catalog import KNOWN_DATASETS
from gapsum.runtime.errors import GapsumError

USUAL = InputSettings()


def load(name, folder, files=None):
    for path, text in (files or {}).items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_text(text, encoding="utf-8")
    check_dataset(f"{name}={folder}", USUAL)
    return load_dataset(f"{name}={folder}", USUAL)


def contents(dataset):
    return {name: [(row.document, *row.references) for row in rows] for name, rows in dataset.splits.items() if rows}


def lines(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


def test_aeslc_has_one_reference(tmp_path):
    dataset = load("aeslc", tmp_path, {"x/dev/a.subject": "Hi,\nsee @subject.\n\n@subject\nNote\n\n@ann0\nother"})
    assert contents(dataset) == {"validation": [("Hi,\nsee @subject.", "Note")]}
    with pytest.raises(GapsumError, match="Give it as aeslc="):
        check_dataset(str(tmp_path), USUAL)


def test_stories_follow_the_lists_of_addresses(tmp_path):
    story = "A caption\n\nIt rained!\n\n@highlight\n\nRain\n\n@highlight\n\nWet."
    stories = {"http://a": story, "http://empty": "@highlight\n\nRain", "http://unlisted": story}
    files = {f"cnn/stories/{hashlib.sha1(url.encode()).hexdigest()}.story": text for url, text in stories.items()}
    dataset = load("cnn_dailymail", tmp_path, files | {"all_test.txt": "http://a\nhttp://empty\n"})
    assert contents(dataset) == {"test": [("A caption . It rained!", "Rain .\nWet.")]}
    assert sum(note.startswith("Rows left out") and "): 1 (" in note for note in dataset.notes) == 2


def test_xsum_drops_share_buttons_and_keeps_empty_documents(tmp_path):
    head = "[SN]URL[SN]\nu\n\n[SN]TITLE[SN]\nt\n\n[SN]FIRST-SENTENCE[SN]\nFirst.\n\n[SN]RESTBODY[SN]\n"
    files = {"d/1.summary": head + "Share this with\nEmail\nOne.\n\nTwo.\n", "d/2.summary": head}
    assert "the authors' splits are not used" in "\n".join(load("xsum", tmp_path, files).notes)
    splits = {"XSum-TRAINING-DEV-TEST-SPLIT-90-5-5.json": '{"train": [],\n"validation": ["1"], "test": ["2"]}'}
    dataset = load("xsum", tmp_path, splits)
    assert contents(dataset) == {"validation": [("One.\nTwo.", "First.")], "test": [("", "First.")]}
    assert "Rows kept with an empty document: 1" in "\n".join(dataset.notes)


def test_wikihow_follows_its_authors_rules(tmp_path):
    table = 'headline,title,text\n"\nGo.,\nStop.",How to Go," Walk on slowly.\n\n,Then rest there."\n'
    table += "Long one,How to B,Short\nx\n"
    dataset = load("wikihow", tmp_path, {"wikihowAll.csv": table, "all_test.txt": "HowtoGo\nHowtoB\n"})
    assert contents(dataset) == {"test": [("Walk on slowly.\nThen rest there.", "Go.\nStop.")]}
    assert sum(note.startswith("Rows left out") for note in dataset.notes) == 2


def test_tifu_keeps_posts_with_a_summary(tmp_path):
    posts = [{"selftext_without_tldr": f"Post {n}", "title": "t", "tldr": f"s{n}"} for n in range(10)]
    others = [{"selftext_without_tldr": "a"}, {"selftext_without_tldr": "b", "tldr": None}]
    dataset = load("reddit_tifu", tmp_path, {"tifu_all_tokenized_and_filtered.json": lines(*others, *posts)})
    assert [len(rows) for rows in dataset.splits.values()] == [8, 1, 1]
    assert "Rows left out (the summary is empty): 2" in "\n".join(dataset.notes)


@pytest.mark.parametrize(
    ("name", "files", "expected"),
    [
        (
            "arxiv",
            {"test.txt": lines({"article_text": ["a .", "b ."], "abstract_text": ["<S> c . </S>", "<S> d </S>"]})},
            ("a .\nb .", "c .\nd"),
        ),
        (
            "billsum",
            {f"{part}_test_data_final_OFFICIAL.jsonl": lines({"text": part, "summary": "s"}) for part in ("us", "ca")},
            ("us", "s"),
        ),
        ("billsum", {"america_test.jsonl": lines({"text": "us", "summary": "s"})}, ("us", "s")),
        ("gigaword", {"test.article.filter.txt": "a", "test.title.filter.txt": "s"}, ("a", "s")),
        ("multi_news", {"test.src": "raw", "test.src.cleaned": "aNEWLINE_CHARb", "test.tgt": "s"}, ("a\nb", "s")),
        (
            "gigaword",
            {"Giga/input.txt": "a <unk>", "Giga/task1_ref0.txt": "s", "DUC2004/input.txt": "x"},
            ("a UNK", "s"),
        ),
        (
            "gigaword",
            {"test.src": "a ##b", "test.tgt": "x", "org_data/test.src.txt": "ab", "org_data/test.tgt.txt": "s"},
            ("ab", "s"),
        ),
    ],
)
def test_other_layouts(tmp_path, name, files, expected):
    assert contents(load(name, tmp_path, files)) == {"test": [expected]}
    assert [(row.document, *row.references) for row in read_labelled(f"{name}={tmp_path}", USUAL)] == [expected]


@pytest.mark.parametrize(("name", "site"), [("newsroom", "cornell.edu"), ("wikihow", "WikiHow-Dataset")])
def test_a_manual_download_is_explained(name, site):
    with pytest.raises(GapsumError, match=rf"by hand.*{site}.*{name}=FOLDER"):
        check_dataset(name, USUAL)


def parquet(tag, count):
    table = pyarrow.table({"document": [f"{tag} {n}" for n in range(count)], "summary": ["s"] * count})
    pyarrow.parquet.write_table(table, file := io.BytesIO())
    return file.getvalue()


REPOSITORIES = {
    ("FiscalNote/billsum", "main"): {
        f"data/{split}-00000-of-00001.parquet": parquet(split, count)
        for split, count in [("train", 20), ("test", 3), ("ca_test", 4)]
    },
    ("Harvard/gigaword", "main"): {"gigaword.py": b"raise SystemExit", "data/ggw_data.zip": b"PK"},
    ("Harvard/gigaword", "refs/convert/parquet"): {
        f"default/{split}/0000.parquet": parquet(split, 2) for split in ("train", "validation", "test")
    },
    ("ccdv/arxiv-summarization", "refs/convert/parquet"): {"document/partial-train/0000.parquet": parquet("x", 2)},
}


class Hub(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        path = urllib.parse.unquote(self.path.partition("?")[0])
        pages = {}
        for (repository, branch), files in REPOSITORIES.items():
            listed = [{"type": "file", "path": name, "size": len(data), "oid": "0"} for name, data in files.items()]
            pages[f"/api/datasets/{repository}/tree/{branch}"] = json.dumps(listed).encode()
            pages |= {f"/datasets/{repository}/resolve/{branch}/{name}": data for name, data in files.items()}
        body = pages.get(path, b"")
        self.server.asked.append(path)
        self.send_response(200 if path in pages else 404 if "arxiv" in path else 403)
        if path not in pages and "arxiv" in path:
            self.send_header("X-Error-Code", "RevisionNotFound")
        self.send_header("X-Repo-Commit", "a" * 40)
        self.send_header("ETag", hashlib.sha1(body).hexdigest())
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


CLIENT = """
import json
from finetune.data.dataset import *
from finetune.data.documents import read_labelled
from gapsum.runtime.errors import GapsumError
results = {"streamed": [row.document for row in read_labelled("gigaword", InputSettings())]}
for name in ("billsum", "arxiv", "xsum"):
    try:
        check_dataset(name, InputSettings())
        results[name] = [len(rows) for rows in load_dataset(name, InputSettings()).splits.values()]
    except GapsumError as error:
        results[name] = str(error)
print(json.dumps(results))
"""


def test_the_hub_through_its_own_client(tmp_path, monkeypatch):
    """In another process, since the client reads its address when it is imported."""
    monkeypatch.setenv("GAPSUM_CACHE", str(tmp_path / "cache"))
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.asked = []
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        environment = {key: value for key, value in os.environ.items() if not key.startswith("HF_")} | {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path / "hub"),
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "NO_PROXY": "127.0.0.1",
            "no_proxy": "127.0.0.1",
        }
        done = subprocess.run([sys.executable, "-c", CLIENT], env=environment, capture_output=True, text=True)
        server.shutdown()
    assert done.returncode == 0, done.stderr
    results = json.loads(done.stdout)
    assert (results["streamed"], results["billsum"]) == (["test 0", "test 1"], [18, 2, 3])
    assert "no whole copy of arxiv" in results["arxiv"]
    assert "could not be downloaded from EdinburghNLP/xsum" in results["xsum"]
    assert "xsum=FOLDER" in results["xsum"]
    assert not [path for path in server.asked if any(word in path for word in (".py", "ca_test", "default/train"))]
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)  # Once it is prepared, a set needs no hub.
    check_dataset("billsum", USUAL)
    assert len(load_dataset("billsum", USUAL).splits["train"]) == 18


def test_the_samples_cover_every_set():
    assert {sample.dataset.partition("=")[0] for sample in SAMPLES} == set(KNOWN_DATASETS) - {"nyt"}


@pytest.mark.realdata
@pytest.mark.parametrize("sample", SAMPLES, ids=lambda sample: sample.dataset)
def test_real_samples_have_their_counts(real_data, tmp_path, sample):
    check_dataset(sample.argument(real_data), USUAL)
    dataset = load_dataset(sample.argument(real_data), USUAL)
    assert tuple(map(len, dataset.splits.values())) == sample.counts
    assert len(load_dataset(sample.training_argument(real_data, tmp_path), USUAL).splits["train"]) > 0


@pytest.mark.realdata
def test_real_posts_without_summaries(real_data):
    for path, count in UNLABELLED.items():
        assert sum(bool(row.document) for row in read_labelled(str(real_data / path), USUAL)) == count
        with pytest.raises(GapsumError, match=r"no column 'summary' \(found: 'documents'\)"):
            check_dataset(f"reddit_tifu={real_data / path}", USUAL)


@pytest.mark.realdata
@pytest.mark.parametrize(
    ("name", "native", "tables", "shared"),
    [
        ("aeslc", "aeslc/native", "aeslc", 20),
        ("cnn_dailymail", "cnndm/native", "cnndm", 10),
        ("multi_news", "other/multi_news/rebuilt_native", "other/multi_news", 10),
    ],
)
def test_the_authors_files_give_the_same_text_as_tables(real_data, name, native, tables, shared):
    ours, theirs = (
        {row.id: row for rows in load(name, real_data / path).splits.values() for row in rows}
        for path in (native, tables)
    )
    ids = sorted(ours.keys() & theirs.keys())
    assert len(ids) == shared
    assert [ours[id] for id in ids] == [theirs[id] for id in ids]
