"""FineWeb-2, FineWeb-Edu and XL-Sum, on the imitation of the hub and from their authors' files."""

import csv
import io
import json
import re
import tarfile

import pyarrow
import pyarrow.parquet
import pytest
from prose import documents
from shards import in_this_process, make_shards

from finetune.data.dataset import InputSettings, check_dataset, fetch_dataset, load_dataset
from finetune.data.documents import read_labelled
from finetune.reports.published import full_data_scores
from gapsum.cli import main
from gapsum.labelled.catalog import XLSUM_DATASETS, find_known_dataset
from gapsum.labelled.first_rows import read_first_rows
from gapsum.records import find_files, read_documents
from gapsum.runtime.errors import GapsumError
from gapsum.text.sentences import check_language
from pretrain.corpora.command import _canonical_dataset, corpus_with_workers
from pretrain.corpora.settings import CorpusSettings
from tokenizer.language import language_of_corpus
from tokenizer.sample import sample_documents

USUAL = InputSettings()
# The number of training files. Each has one document, which is its own path.
SUBSETS = {"deu_Latn": 3, "deu_Latn_removed": 9, "cmn_Hani": 1, "srp_Cyrl": 2, "srp_Latn": 1, "nob_Latn": 1}
SUBSETS |= {"arb_Arab": 2, "arb_Latn": 1, "arz_Arab": 3, "gsw_Latn": 1}
SPLIT_ROWS = {"train": 6, "val": 2, "test": 3}


def parquet(texts):
    table = pyarrow.table({"text": texts, "url": ["https://example.org"] * len(texts)})
    pyarrow.parquet.write_table(table, file := io.BytesIO(), row_group_size=20)
    return file.getvalue()


def tables(subset):
    def row(split, n):
        return {"id": f"{split}{n}", "title": "Title", "summary": f"Summary {n}.", "text": f"{subset} {split} {n}."}

    return {
        f"{subset}_{split}.jsonl": "".join(json.dumps(row(split, n)) + "\n" for n in range(count)).encode()
        for split, count in SPLIT_ROWS.items()
    }


def archive(files):
    with tarfile.open(fileobj=(stored := io.BytesIO()), mode="w:bz2") as tar:
        for name, content in files.items():
            member = tarfile.TarInfo(f"./{name}")
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))
    return stored.getvalue()


@pytest.fixture
def hub(empty_hub, monkeypatch, tmp_path):
    monkeypatch.setenv("GAPSUM_CACHE", str(tmp_path / "cache"))
    web = [f"data/{name}/train/000_{n:05}.parquet" for name, count in SUBSETS.items() for n in range(count)]
    web += [f"data/{name}/test/000_00000.parquet" for name in SUBSETS]
    edu = ["sample/10BT/000_00000.parquet", "sample/100BT/000_00000.parquet", "data/CC-MAIN-2013-20/train-0.parquet"]
    empty_hub.repositories = {
        "datasets/HuggingFaceFW/fineweb-2": {path: parquet([path]) for path in web},
        "datasets/HuggingFaceFW/fineweb-edu": {path: parquet([path]) for path in edu},
        "datasets/csebuetnlp/xlsum": {"xlsum.py": b"raise SystemExit"}
        | {f"data/{name}_XLSum_v2.0.tar.bz2": archive(tables(name)) for name in ("french", "hindi")},
    }
    return empty_hub


def texts(name, max_files=None):
    return [document.text for file in find_files([name], max_files) for document in read_documents(file.path)]


def downloads(hub):
    return {request.path.partition("/resolve/")[2].partition("/")[2] for request in hub.requests} - {""}


@pytest.mark.parametrize(
    ("language", "subset"),
    [(language, "deu_Latn") for language in ("de", "DE", "deu", "deu_Latn", "de-latn")]
    + [("zh", "cmn_Hani"), ("sr", "srp_Cyrl"), ("sr-Latn", "srp_Latn"), ("ar", "arb_Arab"), ("no", "nob_Latn")]
    + [("nb", "nob_Latn"), ("gsw", "gsw_Latn")],
)
def test_fineweb_2_reads_only_a_languages_training_split(hub, language, subset):
    expected = [f"data/{subset}/train/000_{n:05}.parquet" for n in range(SUBSETS[subset])]
    assert texts(f"fineweb-2:{language}") == expected


def test_fineweb_edu_is_its_smallest_sample_unless_another_part_is_named(hub):
    assert texts("fineweb-edu") == ["sample/10BT/000_00000.parquet"]
    assert texts("fineweb-edu:100bt") == ["sample/100BT/000_00000.parquet"]
    assert texts("fineweb-edu:all") == ["data/CC-MAIN-2013-20/train-0.parquet"]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("fineweb-2", "needs a language"),
        ("fineweb-2:en", "no English. Name fineweb-edu"),
        ("fineweb-2:deu_Latn_removed", r"Close ones are deu_Latn\. "),
        ("fineweb-2:de-AT", r"Close ones are deu_Latn\. "),
        ("fineweb-2:dez", "Close ones are deu_Latn"),
        ("fineweb2:de", r"Did you mean fineweb-2:de\?"),
        ("fineweb-edu:de", "no part 'de'"),
        ("fineweb-edu:350BT", "no Parquet files in sample/350BT"),
    ],
)
def test_a_wrong_corpus_name_gets_a_remedy(hub, name, message):
    with pytest.raises(GapsumError, match=message):
        find_files([name])


def test_a_downloaded_corpus_of_the_same_name_comes_first(hub, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "fineweb-edu").mkdir()
    (tmp_path / "fineweb-edu/a.parquet").write_bytes(parquet(["Mine."]))
    assert (texts("fineweb-edu"), hub.requests) == (["Mine."], [])


def test_max_files_bounds_what_shard_and_plan_take(hub, small_tokenizer, tmp_path, capsys):
    command = ["shard", "fineweb-2:de", f"--tokenizer={small_tokenizer}", f"--out={tmp_path / 'out'}", "--max-files=2"]
    assert main(["plan", "--json", "--", *command]) == 0
    assert '"text_bytes"' in capsys.readouterr().out and not downloads(hub)
    shards = make_shards("fineweb-2:de", small_tokenizer, tmp_path / "out", max_files=2)
    assert shards.counts["train"]["documents"] == 2
    assert downloads(hub) == {f"data/deu_Latn/train/000_0000{n}.parquet" for n in range(2)}


def test_a_sample_reads_only_the_beginning_of_a_fineweb_file(hub):
    all_texts = documents(400)
    hub.repositories["datasets/HuggingFaceFW/fineweb-edu"] = {"sample/10BT/0.parquet": parquet(all_texts)}
    sample = sample_documents(find_files(["fineweb-edu"]), 5000, seed=0).texts()
    assert len(sample) > 5 and set(sample) <= set(all_texts[:60])


def test_xlsum_has_45_sets_with_languages_and_published_scores():
    assert sum(sum(known.sizes) for known in XLSUM_DATASETS.values()) == 1_351_253  # The authors' 1.35 million.
    assert len(XLSUM_DATASETS) == 45
    for name, known in XLSUM_DATASETS.items():
        check_language(known.language)
        assert find_known_dataset(f"xlsum:{name}") is known
        assert find_known_dataset(f"xlsum:{known.language}").language == known.language
        ((rouge1, rouge2, rouge_l),) = full_data_scores(known).values()
        assert rouge1 > rouge_l > rouge2


@pytest.mark.parametrize(
    ("language", "subset"),
    [(language, "french") for language in ("fr", "French", "fra", "fra_Latn", "fr=some/folder")]
    + [("zh", "chinese_simplified"), ("zh-TW", "chinese_traditional"), ("sr-Latn", "serbian_latin")]
    + [("en", "english"), ("pcm", "pidgin"), ("swh_Latn", "swahili"), ("scottish-gaelic", "scottish_gaelic")],
)
def test_xlsum_takes_codes_and_names(language, subset):
    assert find_known_dataset(f"xlsum:{language}").name == f"xlsum:{subset}"


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("xlsum:frensh", r"Did you mean xlsum:french\?"),
        ("xlsum:serbian", "xlsum:serbian_cyrillic or xlsum:serbian_latin"),
        ("xlsum:de", "no language 'de'.*amharic, arabic"),
        ("xlsum", "Did you mean xlsum:LANGUAGE"),
        ("xl-sum:fr", "Did you mean xlsum:fr"),
        ("xlsum:welsh", "no whole copy of xlsum:welsh.*welsh_train.jsonl.*xlsum:welsh=FOLDER"),
    ],
)
def test_a_wrong_xlsum_name_gets_a_remedy(hub, name, message):
    with pytest.raises(GapsumError, match=message):
        check_dataset(name, USUAL)


def assert_is_french(dataset):
    assert dataset.name == "xlsum-french"
    for rows, (split, count) in zip(dataset.splits.values(), SPLIT_ROWS.items(), strict=True):
        expected = [(f"{split}{n}", f"french {split} {n}.", (f"Summary {n}.",)) for n in range(count)]
        assert [(row.id, row.document, row.references) for row in rows] == expected


def test_xlsum_downloads_one_archive_once_under_any_name(hub):
    check_dataset("xlsum:fr", USUAL)
    assert not downloads(hub)
    assert [row.id for row in read_labelled("xlsum:fr", USUAL)] == ["test0", "test1", "test2"]
    fetch_dataset("xlsum:fr", USUAL)
    assert downloads(hub) == {"data/french_XLSum_v2.0.tar.bz2"}
    hub.requests.clear()
    assert_is_french(load_dataset("xlsum:french", USUAL))
    assert not hub.requests
    assert _canonical_dataset("xlsum:fr") == "xlsum:french"  # `corpus --exclude` stores this.


@pytest.mark.parametrize("is_packed", [False, True])
def test_xlsum_takes_its_own_language_from_the_authors_download(tmp_path, is_packed):
    for name in ("french", "hindi"):
        files = {f"{name}_XLSum_v2.0.tar.bz2": archive(tables(name))} if is_packed else tables(name)
        for file, content in files.items():
            (tmp_path / file).write_bytes(content)
    assert_is_french(load_dataset(f"xlsum:fr={tmp_path}", USUAL))
    assert [row.id for row in read_first_rows(f"xlsum:fr={tmp_path}", USUAL, 5)] == ["val0", "val1"]
    with pytest.raises(GapsumError, match="files for french, and none for welsh"):
        check_dataset(f"xlsum:cy={tmp_path}", USUAL)


@pytest.mark.parametrize(
    ("content", "message"), [(archive(tables("french"))[:-40], "cut off"), (archive({"a": b""}), "no french_test")]
)
def test_a_bad_xlsum_archive_is_named(tmp_path, content, message):
    (path := tmp_path / "french_XLSum_v2.0.tar.bz2").write_bytes(content)
    with pytest.raises(GapsumError, match=message):
        check_dataset(f"xlsum:fr={path}", USUAL)


def test_a_sweep_on_xlsum_shows_the_published_scores(hub, pegasus, tmp_path):
    out = tmp_path / "sweep"
    flags = [f"--init={pegasus}", "--examples=0", "--target-tokens=4", "--beams=1", "--processes=1", f"--out={out}"]
    assert main(["sweep", "xlsum:fr", "xlsum:french", *flags]) == 0
    assert [row["dataset"] for row in csv.DictReader((out / "results.csv").open())] == ["xlsum-french"]
    assert not [path for path in out.rglob("*") if ":" in path.name]
    page = re.sub(r"<[^>]*>|\s", "", (out / "report.html").read_text())
    assert "mT5-base(45languages)all35.3416.1728.20" in page and "theirownstemmers" in page


def test_a_recipe_passes_both_names_on_as_they_are(hub, pegasus, tmp_path, capsys):
    variables = ["corpus=fineweb-2:de", "dataset=xlsum:fr", f"model={pegasus}"]
    assert main(["run", "adapt", f"--out={tmp_path / 'out'}", "--dry-run", *(f"--set={it}" for it in variables)]) == 0
    commands = capsys.readouterr().out
    assert " fineweb-2:de " in commands and "sweep xlsum:fr " in commands
    assert downloads(hub) == {"data/deu_Latn/train/000_00000.parquet"}  # The check reads the first record.


@pytest.mark.parametrize(("name", "language"), [("de", "de"), ("arz", "ar"), ("gsw", None)])
def test_corpus_keeps_fineweb_2_and_passes_its_language_on(hub, tmp_path, name, language):
    files = find_files([f"fineweb-2:{name}"])
    settings = CorpusSettings(inputs=f"fineweb-2:{name}", out=tmp_path / "out", min_words=1, keep_duplicates=True)
    assert corpus_with_workers(settings, in_this_process)["documents"] == len(files)
    for corpus in (files, find_files([str(tmp_path / "out")])):
        assert getattr(language_of_corpus(corpus), "code", None) == language
