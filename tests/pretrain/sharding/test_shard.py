"""The sharding job, in this process. test_shard_on_ray.py runs it on Ray."""

import contextlib
import gzip
import io
import itertools
import json
import os
import pickle
import shutil
import tarfile
from collections import Counter

import fsspec
import numpy as np
import pytest
from commands import gapsum
from prose import documents, write_corpus, write_jsonl
from shards import WorkersInThisProcess, contents, make_shards, small_tokenizer

from cluster.ray_data.inputs import plan_input
from gapsum import GapsumError
from gapsum.cli import main
from gapsum.io import storage
from gapsum.io.folder import own_folder
from gapsum.records import CorpusFile
from pretrain.sharding import sources as shard_sources
from pretrain.sharding.command import COMMAND, shard_with_workers
from pretrain.sharding.examples.maker import ExampleMaker
from pretrain.sharding.job import VALIDATION_BYTES
from pretrain.sharding.settings import ShardSettings
from pretrain.sharding.verify import VerifySettings, verify
from pretrain.shards.folder import ShardFolder
from pretrain.shards.inspect import InspectSettings, inspect
from pretrain.shards.member import decode_example, encode_example
from tokenizer.tokenizer import Tokenizer

SMALL = {"tar_text_mb": 0.02, "window": 64}


@pytest.fixture(scope="module")
def vocabulary(tmp_path_factory):
    return small_tokenizer(tmp_path_factory.mktemp("vocabulary"))


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    folder = tmp_path_factory.mktemp("corpus")
    for number in range(3):
        write_corpus(folder / f"part.{number}.jsonl", 200, seed=number)
    return folder


@pytest.fixture(scope="module")
def reference(corpus, vocabulary, tmp_path_factory):
    out = tmp_path_factory.mktemp("reference")
    make_shards(corpus, vocabulary, out, **SMALL)
    return out


@pytest.fixture
def copy(reference, tmp_path):
    return shutil.copytree(reference, tmp_path / "copy")


@pytest.fixture
def watched(monkeypatch):
    """Shards, and returns the names of the tars that were made and of the files that were read."""

    def run(corpus, vocabulary, out, stop_after=None, **settings):
        made, read, read_documents = [], [], shard_sources.read_documents

        class Workers(WorkersInThisProcess):
            def run(self, spec, sources):
                for tar in super().run(spec, sources):
                    made.append(tar.name)
                    if len(made) == stop_after:
                        raise KeyboardInterrupt
                    yield tar

        with monkeypatch.context() as patch, contextlib.suppress(KeyboardInterrupt):
            patch.setattr(shard_sources, "read_documents", lambda p, **k: read.append(p) or read_documents(p, **k))
            shard_with_workers(
                ShardSettings(corpus=corpus, tokenizer=vocabulary, out=out, **SMALL | settings), Workers()
            )
        return made, [os.path.basename(path) for path in read]

    return run


def everything(shards, split):
    return shards.read(split, 0, shards.count(split))


def texts_of(shards, split):
    tokenizer = Tokenizer.load(shards.tokenizer_folder)
    return [tokenizer.decode(example.tokens.tolist()) for example in everything(shards, split)]


def candidates(count):
    """Texts whose hash makes them candidates for validation."""
    texts = (f"Bada {number}." for number in itertools.count())
    return list(itertools.islice((t for t in texts if shard_sources._hash(t.encode()) * 100 < 1 << 64), count))


def test_shards_hold_every_window_once_and_shuffled(corpus, vocabulary, tmp_path):
    options = {"window": 64, "language": "de", "strategies": ("ind-uniq", "seq-orig"), "drop_stop_words": True}
    shards = make_shards(corpus, vocabulary, tmp_path, tar_text_mb=0.02, **options)
    texts = [text for seed in range(3) for text in documents(200, seed)]
    expected = [
        encode_example(e) for made in ExampleMaker(Tokenizer.load(str(vocabulary)), **options).make(texts) for e in made
    ]
    stored = [encode_example(e) for split in ("train", "validation") for e in everything(shards, split)]
    assert Counter(stored) == Counter(expected)
    assert len(set(stored[:20]) & set(expected[:20])) < 10
    assert (shards.strategies, shards.window) == (options["strategies"], 64)
    assert shards.counts["train"]["documents"] + shards.counts["validation"]["documents"] == 600
    assert shards.counts["train"]["tokens"] == sum(len(e.tokens) for e in everything(shards, "train"))
    assert Tokenizer.load(shards.tokenizer_folder).fingerprint == shards.tokenizer_fingerprint


def test_neighbours_sum_to_nearly_equal_lengths(corpus, vocabulary, tmp_path):
    shards = make_shards(corpus, vocabulary, tmp_path, window=0)
    lengths = np.array([len(example.tokens) for example in everything(shards, "train")])
    spread_if_random = lengths.std() * 16**0.5
    assert np.convolve(lengths, np.ones(16), "valid").std() < 0.5 * spread_if_random


def test_the_seed_changes_only_the_order(corpus, vocabulary, reference, tmp_path):
    one, other = (
        make_shards(corpus, vocabulary, reference, **SMALL),
        make_shards(corpus, vocabulary, tmp_path, seed=1, **SMALL),
    )
    assert texts_of(one, "train") != texts_of(other, "train")
    assert sorted(texts_of(one, "train")) == sorted(texts_of(other, "train"))


def test_plain_webdataset_opens_the_tars(corpus, vocabulary, reference):
    import webdataset

    samples = list(webdataset.WebDataset(sorted(map(str, reference.glob("train-*.tar"))), shardshuffle=False))
    expected = everything(make_shards(corpus, vocabulary, reference, **SMALL), "train")
    assert [decode_example(s["example"]).tokens.tolist() for s in samples] == [e.tokens.tolist() for e in expected]
    assert len({sample["__key__"] for sample in samples}) == len(samples)


def test_webdatasets_writer_gives_the_same_tar(reference):
    import webdataset

    tar, written = reference / "train-00000-00000.tar", io.BytesIO()
    with webdataset.TarWriter(written, user="", group="", mode=0o644, mtime=0, encoder=False) as writer:
        for sample in webdataset.WebDataset([str(tar)], shardshuffle=False):
            writer.write({"__key__": sample["__key__"], "example": sample["example"]})
    assert written.getvalue() == tar.read_bytes()


@pytest.mark.parametrize("place", ["{tmp}/odd #{{1..2}}", "memory://{tmp.name}"])
def test_a_shard_folder_gives_a_ready_webdataset(corpus, vocabulary, tmp_path, place):
    def members(dataset):
        return [encode_example(sample["example"]) for sample in dataset]

    shards = make_shards(corpus, vocabulary, place.format(tmp=tmp_path), **SMALL)
    for split in ("validation", "train"):
        expected = list(map(encode_example, everything(shards, split)))
        assert members(shards.webdataset(split)) == expected
    # A DataLoader's workers get it pickled.
    shuffled = members(pickle.loads(pickle.dumps(shards.webdataset(shardshuffle=100, seed=1))))
    assert shuffled != expected and sorted(shuffled) == sorted(expected)
    storage.remove(shards.path)


def test_the_webdataset_refuses_a_tar_that_is_cut_at_a_header(copy):
    with tarfile.open(path := copy / "train-00001-00000.tar") as tar:
        os.truncate(path, tar.getmembers()[2].offset)
    with pytest.raises(GapsumError, match=r"train-00001-00000\.tar is damaged"):
        list(ShardFolder(copy).webdataset())


@pytest.mark.parametrize(("count", "expected"), [(5, 0), (50, 0), (99, 0), (150, 1), (420, 4)])
def test_validation_is_at_most_one_in_a_hundred(vocabulary, tmp_path, count, expected):
    texts = candidates(5) + documents(count - 5, most_sentences=2)
    shards = make_shards(write_jsonl(tmp_path / "c.jsonl", ({"text": t} for t in texts)), vocabulary, tmp_path / "out")
    assert (shards.count("train"), shards.count("validation")) == (count - expected, expected)


def test_copies_of_a_text_stay_on_one_side(vocabulary, tmp_path):
    common, rare = candidates(2)
    texts = [common] * 30 + [rare] * 2 + [f"Dafa {i}." for i in range(1500)]
    shards = make_shards(write_jsonl(tmp_path / "c.jsonl", ({"text": t} for t in texts)), vocabulary, tmp_path / "out")
    train, validation = texts_of(shards, "train"), texts_of(shards, "validation")
    assert 2 <= len(validation) <= 15 and len(train) + len(validation) == len(texts)
    assert not set(train) & set(validation)


def test_plans_for_c4_and_for_tiny_files():
    c4 = plan_input([CorpusFile(f"c4-{i}.json.gz", 320_000_000) for i in range(1024)], None, VALIDATION_BYTES)
    assert len(c4.groups) == 1024
    assert 750e9 / c4.batch_bytes < 30_000
    assert 5e6 < 750e9 / c4.held_out_interval < c4.batch_bytes
    tiny = plan_input([CorpusFile(f"{i}.txt", 300) for i in range(10_000)], None)
    assert 8 <= len(tiny.groups) <= 16


def test_a_rerun_does_only_the_rest(corpus, vocabulary, reference, tmp_path, watched):
    first, _ = watched(corpus, vocabulary, tmp_path, stop_after=6)
    (tmp_path / "train-00002-00000.tar.1234abcd.partial").write_text("left by a killed worker")
    second, read = watched(corpus, vocabulary, tmp_path)
    assert sorted(first + second) == sorted(path.stem for path in reference.glob("*.tar"))
    assert read == ["part.1.jsonl", "part.2.jsonl"]
    assert contents(tmp_path) == contents(reference)
    assert watched(corpus, vocabulary, tmp_path) == ([], [])


@pytest.mark.parametrize(
    ("lost", "made", "read"),
    [
        ("train-00001-00001.tar", ["train-00001-00001"], ["part.1.jsonl"]),
        ("train-00002-00000.idx", ["train-00002-00000"], ["part.2.jsonl"]),
        ("validation-00003-00000.tar", ["validation-00003-00000"], []),
        ("manifest.json", [], []),
        ("tokenizer/spiece.model", [], []),
    ],
)
@pytest.mark.parametrize("how", ["deleted", "damaged"])
def test_a_lost_file_is_rebuilt_alone(corpus, vocabulary, reference, copy, watched, capsys, how, lost, made, read):
    if how == "damaged":
        data = bytearray((copy / lost).read_bytes())
        data[0] ^= 1
        (copy / lost).write_bytes(data)
        assert main(["verify", str(copy)]) == 2
        assert lost in capsys.readouterr().err
    if how == "deleted" or lost == "manifest.json":
        (copy / lost).unlink()
    assert watched(corpus, vocabulary, copy) == (made, read)
    assert contents(copy) == contents(reference)
    assert main(["verify", str(copy)]) == 0


def test_verify_lists_every_problem(copy):
    (copy / "train-00000-00000.tar").unlink()
    os.truncate(copy / "train-00000-00001.tar", 1024)
    (copy / "rejected.jsonl").write_text("x")
    problems = verify(VerifySettings(shards=copy)).problems
    assert problems.keys() == {"train-00000-00000.tar", "train-00000-00001.tar", "rejected.jsonl"}
    assert problems["train-00000-00000.tar"] == "is missing" and "1,024 bytes" in problems["train-00000-00001.tar"]


def test_a_finished_folder_returns_without_ray(corpus, vocabulary, copy):
    arguments = ("shard", corpus, "--tokenizer", vocabulary, "--out", copy, "--window", 64, "--tar-text-mb", 0.02)
    result = gapsum(*arguments, "--strategies", "seq-uniq,ind-orig", env={"PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "numpy" in imported and not imported & {"ray", "numba", "torch"}
    assert "already finished" in result.stderr and "600 documents" in result.stdout


def test_other_settings_and_other_input_are_refused(corpus, vocabulary, reference, copy, tmp_path):
    with pytest.raises(GapsumError, match=r"window: 64 there, 128 now\n  seed: 0 there, 3 now"):
        make_shards(corpus, vocabulary, copy, **SMALL | {"window": 128, "seed": 3})
    with pytest.raises(GapsumError, match=r"part\.2\.jsonl is no longer"):
        make_shards(corpus, vocabulary, copy, max_files=2, **SMALL)
    assert contents(copy) == contents(reference)


def test_input_is_compared_by_content(corpus, vocabulary, tmp_path, watched):
    files = shutil.copytree(corpus, tmp_path / "files")
    watched(files, vocabulary, tmp_path / "out")
    moved = shutil.copytree(files, tmp_path / "moved", copy_function=shutil.copy)
    assert watched(moved, shutil.copytree(vocabulary, tmp_path / "vocabulary"), tmp_path / "out") == ([], [])
    (files / "part.0.jsonl").write_text((files / "part.0.jsonl").read_text().replace("a", "e"))
    write_corpus(files / "part.1.jsonl", 10)
    write_corpus(files / "part.3.jsonl", 10)
    with pytest.raises(GapsumError, match=r"0\.jsonl has other content\n.*1\.jsonl had .* bytes.*\n.*3\.jsonl is new"):
        watched(files, vocabulary, tmp_path / "out")


def test_a_cut_off_file_can_be_mended_without_losing_the_rest(corpus, vocabulary, tmp_path, watched):
    files = shutil.copytree(corpus, tmp_path / "files")
    whole = gzip.compress(write_corpus(tmp_path / "last", 300, seed=7).read_bytes())
    (files / "part.3.jsonl.gz").write_bytes(whole[:-500])
    with pytest.raises(GapsumError, match=r"part\.3\.jsonl\.gz"):
        watched(files, vocabulary, tmp_path / "out")
    with pytest.raises(GapsumError, match="other input"):
        watched(tmp_path / "last", vocabulary, tmp_path / "out")
    (files / "part.3.jsonl.gz").write_bytes(whole)
    assert watched(files, vocabulary, tmp_path / "out")[1] == ["part.3.jsonl.gz"]
    watched(files, vocabulary, tmp_path / "clean")
    assert contents(tmp_path / "out", job=False) == contents(tmp_path / "clean", job=False)


def test_bad_records_are_listed(vocabulary, tmp_path):
    path = write_corpus(tmp_path / "c.jsonl", 300)
    lines = path.read_text().splitlines()
    path.write_text("\n".join([*lines[:41], '{"text": "cut', *lines[41:]]))
    make_shards(path, vocabulary, tmp_path / "out")
    (entry,) = map(json.loads, (tmp_path / "out/rejected.jsonl").read_text().splitlines())
    assert (entry["file"], entry["line"]) == (str(path), 42)
    assert json.loads((tmp_path / "out/manifest.json").read_text())["input"]["rejected_records"] == 1


@pytest.mark.parametrize("text", [" \n", "\u200b"])
def test_a_corpus_without_text_is_an_error_and_leaves_the_folder_free(corpus, vocabulary, tmp_path, text):
    with pytest.raises(GapsumError, match=r"no text.*empty\.jsonl|empty\.jsonl.*no text"):
        make_shards(write_jsonl(tmp_path / "empty.jsonl", [{"text": text}] * 3), vocabulary, tmp_path / "out")
    assert make_shards(corpus, vocabulary, tmp_path / "out", max_files=1).count("train") > 0


def test_check_refuses_bad_input_and_changes_nothing(corpus, vocabulary, tmp_path):
    def check(**values):
        COMMAND.check(ShardSettings(**{"corpus": corpus, "tokenizer": vocabulary, "out": tmp_path / "out"} | values))

    check()
    for values, pattern in (
        ({"text_field": "body"}, "body"),
        ({"corpus": "-"}, "Standard input"),
        ({"out": corpus}, "holds other files"),
        ({"window": 3}, "--window"),
    ):
        with pytest.raises(GapsumError, match=pattern):
            check(**values)
    assert not list(tmp_path.iterdir())


def test_one_owner_at_a_time(corpus, vocabulary, tmp_path):
    with own_folder(str(tmp_path)), pytest.raises(GapsumError, match="in use"):
        make_shards(corpus, vocabulary, tmp_path)


def test_a_store_gets_the_same_shards(corpus, vocabulary, reference, tmp_path, watched):
    url = f"memory://{tmp_path.name}"
    watched(corpus, vocabulary, url, stop_after=5)
    shards = make_shards(corpus, vocabulary, url, **SMALL)
    assert fsspec.filesystem("memory").cat(f"{url}/manifest.json") == (reference / "manifest.json").read_bytes()
    assert not verify(VerifySettings(shards=url)).problems
    assert len(everything(shards, "train")) == shards.counts["train"]["examples"]
    fsspec.filesystem("memory").rm(url, recursive=True)


def test_inspect_measures_what_is_stored(corpus, vocabulary, reference):
    examples = everything(make_shards(corpus, vocabulary, reference, **SMALL), "train")
    result = inspect(InspectSettings(shards=reference, examples=20, strategy="seq-uniq", ratio=0.5))
    assert result.sampled == len(examples)
    assert result.statistics["tokens"][0] == pytest.approx(sum(len(e.tokens) for e in examples) / len(examples))
    assert len(result.examples) == 20
    for shown in result.examples:
        ranks = examples[shown.number].priorities["seq-uniq"]
        assert shown.gaps == [i for i, rank in enumerate(ranks) if rank > len(ranks) - max(len(ranks) // 2, 1)]
    with pytest.raises(GapsumError, match="no scores for ind-uniq"):
        inspect(InspectSettings(shards=reference, strategy="ind-uniq"))


def test_inspect_marks_gaps_and_reads_no_markup(vocabulary, tmp_path, capsys, monkeypatch):
    text = "Bada [/bold] dafa :smile: [red]ga.\nKa lama.\nNa pa."
    make_shards(write_jsonl(tmp_path / "c.jsonl", [{"text": text}]), vocabulary, tmp_path / "[blue]")
    arguments = ["inspect", str(tmp_path / "[blue]"), "--strategy", "lead"]
    monkeypatch.delenv("FORCE_COLOR", raising=False)
    assert main(arguments) == 0
    shown = capsys.readouterr().out
    assert "[[Bada [/bold] dafa :smile: [red]ga.]]\nKa lama.\nNa pa.\n" in shown
    assert "[blue]" in shown and "\x1b" not in shown
    monkeypatch.delenv("NO_COLOR", raising=False)
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    assert main(arguments) == 0
    assert "\x1b[1;33m[[Bada" in capsys.readouterr().out


WRAPPED = "1. The harbour board met on Monday to discuss the dredging of the\nnorthern channel. It has silted up."


def test_a_joined_line_break_is_no_token(vocabulary, tmp_path):
    make_shards(write_jsonl(tmp_path / "in.jsonl", [{"text": WRAPPED + "\nBo"}]), vocabulary, tmp_path / "out")
    (example,), encode = everything(ShardFolder(tmp_path / "out"), "train"), Tokenizer.load(vocabulary).encode
    wanted = WRAPPED[:-18].replace("\n", " "), "It has silted up.\n", "Bo"
    assert [list(ids) for ids in example.sentences()] == list(map(encode, wanted))
