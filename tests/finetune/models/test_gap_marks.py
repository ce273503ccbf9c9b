"""Gap marks before a document: the ids against pretraining's, and every way to a summary against transformers."""

import dataclasses
import json
import shutil
import string

import numpy as np
import pytest
import transformers
from labelled import QUICK, rows
from seq2seq_folders import generated, random_seq2seq
from small_models import TEXTS, bare, snippet_of
from tiny import TINY
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from finetune import CalibrateSettings, FinetuneSettings, Summarizer, SweepSettings, calibrate, finetune, sweep
from finetune.models.decoding import read_decoding
from finetune.models.generation import generate_summaries, resolve_chunking
from finetune.models.generation_config import decoding_from_transformers
from finetune.training.tasks.seq2seq import Seq2SeqTask
from gapsum.cli import main
from gapsum.model.resolve import resolve_model
from gapsum.runtime.errors import GapsumError
from gapsum.training.run import RunFolder
from pretrain import PretrainSettings, pretrain
from pretrain.gaps.example import Example
from pretrain.training.objective import masker_of
from pretrain.training.plan import resolve
from tokenizer.ids import MASK_SENTENCE
from tokenizer.loading import load_model_tokenizer
from tokenizer.stock import load_tokenizer

ROWS = 64
DATA = {"train": rows(4, 0), "validation": rows(2, 1), "test": rows(3, 2)}
# The ids with which each model's input begins under two marks. T5's prefix is "ab ".
OPENINGS = {"pegasus": [MASK_SENTENCE, MASK_SENTENCE], "t5": [4, 6, 7, 59, 58], "bart": [2, 58, 58]}


def save_stock(folder, kind, masks):
    """A model with single letters. As in the real ones, T5's words begin with ▁, and BART's with a space as a byte."""
    is_t5 = kind == "t5"
    names = ["<pad>", "</s>", "<s>", "<unk>", "▁" if is_t5 else "Ġ", ".", *string.ascii_letters, *masks]
    letters = Tokenizer(models.BPE({name: number for number, name in enumerate(names)}, [], unk_token="<unk>"))
    letters.pre_tokenizer = pre_tokenizers.Metaspace() if is_t5 else pre_tokenizers.ByteLevel(add_prefix_space=False)
    letters.decoder = decoders.Metaspace() if is_t5 else decoders.ByteLevel()
    template = "$A </s>" if is_t5 else "<s> $A </s>"
    letters.post_processor = processors.TemplateProcessing(template, special_tokens=[("<s>", 2), ("</s>", 1)])
    letters.add_special_tokens(masks)
    special = {"pad_token": "<pad>", "eos_token": "</s>", "bos_token": "<s>"}
    if masks:
        special |= {"unk_token": "<unk>"} if is_t5 else {"unk_token": "<unk>", "mask_token": masks[0]}
    transformers.PreTrainedTokenizerFast(tokenizer_object=letters, **special).save_pretrained(folder)
    model = random_seq2seq(kind, ROWS, **{} if is_t5 else {"decoder_attention_heads": 2})
    if is_t5:
        model.config.task_specific_params = {"summarization": {"prefix": "ab "}}
    model.generation_config.update(max_length=12, suppress_tokens=[3, *range(58, ROWS)])
    model.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def starts(tmp_path_factory, pegasus):
    folder = tmp_path_factory.mktemp("starts")
    return {
        "pegasus": pegasus,
        "t5": save_stock(folder / "t5", "t5", ["<extra_id_1>", "<extra_id_0>"]),
        "bart": save_stock(folder / "bart", "bart", ["<mask>"]),
    }


def tokenizer_and_decoding(folder, **options):
    model = resolve_model(folder)
    return load_model_tokenizer(model), dataclasses.replace(read_decoding(model), **options)


@pytest.mark.parametrize("kind", OPENINGS)
@pytest.mark.parametrize(("marks", "limit"), [(1, 64), (2, 64), (3, 64), (1, 12)])
def test_the_ids_are_those_of_pretraining_without_the_first_sentences(starts, kind, marks, limit):
    sentences = ["Ab ba.", "Ba ab.", "Aa bb.", "Bb  aa.", "Ab ab ab."]
    objective = {"strategy": "lead", "ratio": (marks / 5,), "kept_share": 0.0, "input_tokens": limit}
    settings = PretrainSettings(shards=("none",), out="none", init=str(starts[kind]), **objective)
    vocabulary = load_tokenizer(str(starts[kind]))
    ids = vocabulary.encode_batch(sentences)
    example = Example(np.concatenate(ids), np.array([len(it) for it in ids]), {})
    masker = masker_of(resolve(settings, is_estimate=True).settings, vocabulary)
    expected = masker(example, False, np.random.default_rng(0))

    tokenizer, decoding = tokenizer_and_decoding(starts[kind], gap_marks=marks, input_tokens=limit)
    encoded = tokenizer.encode_document(" ".join(sentences[marks:]), decoding)
    assert expected.gaps == marks
    assert encoded.ids == expected.pair.source.tolist()
    assert encoded.cut == (expected.cut_tokens > 0)


@pytest.mark.parametrize("kind", OPENINGS)
def test_the_name_of_a_mark_in_a_document_stays_text(starts, kind):
    tokenizer, decoding = tokenizer_and_decoding(starts[kind], gap_marks=2, input_tokens=64)
    ids, opening = tokenizer.encode_document("<mask_1> <extra_id_0> <mask>", decoding).ids, OPENINGS[kind]
    assert ids[: len(opening)] == opening
    assert set(opening[-2:]).isdisjoint(ids[len(opening) :])


@pytest.mark.parametrize("marks", [0, 1])
def test_a_unigram_vocabulary_does_not_spell_a_mark_or_the_end_token(starts, marks, tmp_path):
    """As in the real T5, the special tokens are also pieces of the vocabulary."""
    folder = shutil.copytree(starts["t5"], tmp_path / "t5")
    description = json.loads((folder / "tokenizer.json").read_text())
    pieces = [[name, -1.0] for name in description["model"]["vocab"]]
    description["model"] = {"type": "Unigram", "unk_id": 3, "vocab": pieces}
    (folder / "tokenizer.json").write_text(json.dumps(description))
    tokenizer, decoding = tokenizer_and_decoding(folder, gap_marks=marks)
    ids = tokenizer.encode_document("a <extra_id_0> b </s> c", decoding).ids
    assert (ids.count(59), ids.count(1)) == (marks, 1)
    assert tokenizer.encode_target("a </s> b", 20).ids.count(1) == 1


class Recorder:
    """A searcher that keeps the sources that it is given."""

    device_type = "cpu"

    def __init__(self):
        self.sources = []

    def max_batch_size(self, longest_source):
        return 8

    def generate(self, sources, min_tokens):
        self.sources += sources
        return [[6] for _ in sources]


@pytest.mark.parametrize("long_documents", ["cut", "select", "two-stage"])
def test_the_marks_count_towards_the_window_of_a_long_document(starts, long_documents):
    # With the prefix and the end token, the three sentences fill the window exactly if there is no mark.
    tokenizer, decoding = tokenizer_and_decoding(starts["t5"], gap_marks=2, input_tokens=25)
    searcher = Recorder()
    (_,) = generate_summaries(searcher, tokenizer, decoding, ["Ab ba. Ba ab. Aa bb."], long_documents=long_documents)
    assert all(source[:5] == OPENINGS["t5"] and len(source) <= 25 for source in searcher.sources)
    first_text = tokenizer.decode(searcher.sources[0][5:])
    assert first_text.endswith(".") == (long_documents != "cut")


def test_the_marks_open_every_chunk(starts):
    tokenizer, decoding = tokenizer_and_decoding(starts["t5"], gap_marks=2, chunk_tokens=16)
    assert resolve_chunking(tokenizer, decoding).prefix == len(OPENINGS["t5"])


def summaries_by_transformers(folder, kind, texts, limit):
    """The ids are put together by hand, with two marks."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    opening, space = OPENINGS[kind], " " if kind == "bart" else ""
    bodies = [tokenizer(space + " ".join(text.split()), add_special_tokens=False)["input_ids"] for text in texts]
    sources = [[*opening, *body[: limit - len(opening) - 1], 1] for body in bodies]
    outputs = generated(transformers.AutoModelForSeq2SeqLM.from_pretrained(folder), sources)
    return sources, [bare(text) for text in tokenizer.batch_decode(outputs, skip_special_tokens=True)]


@pytest.mark.parametrize(("kind", "lora"), [("pegasus", None), ("t5", 2), ("bart", None)])
def test_training_the_test_summarize_exports_and_cards_agree(starts, kind, lora, tmp_path, monkeypatch):
    trained_on, micro_batches = [], Seq2SeqTask.micro_batches

    def recording(self, pairs, budget):
        trained_on.extend(pair.source.tolist() for pair in pairs)
        return micro_batches(self, pairs, budget)

    monkeypatch.setattr(Seq2SeqTask, "micro_batches", recording)
    run, export = tmp_path / "run", tmp_path / "export"
    values = QUICK | {"steps": 1, "learning_rate": 1e-4, "input_tokens": 40, "target_tokens": 10, "lora": lora}
    finetune(FinetuneSettings(dataset=DATA, init=starts[kind], out=run, gap_marks=2, cut=True, **values))
    assert trained_on and all(source[: len(OPENINGS[kind])] == OPENINGS[kind] for source in trained_on)
    assert main(["export", str(run), f"--out={export}"]) == 0

    tested = [json.loads(line) for line in (run / "eval/test/predictions.jsonl").read_text().splitlines()]
    assert [row["prediction"] for row in tested] == Summarizer(run, cut=True)([row["document"] for row in tested])
    sources, expected = summaries_by_transformers(run / "model", kind, TEXTS, 40)
    assert list(map(bare, Summarizer(run, cut=True, gap_marks=0)(TEXTS))) != expected
    for folder in [run / "model", export, *[run / "adapter"] * bool(lora)]:
        assert list(map(bare, Summarizer(folder, cut=True)(TEXTS))) == expected
        assert list(map(bare, map(snippet_of(folder), TEXTS))) == expected

    snippet, given = snippet_of(run / "model"), []
    snippet.__globals__["model"].generate = lambda input_ids, **_: given.append(input_ids[0].tolist()) or input_ids
    for text in TEXTS:
        snippet(text)
    assert given == sources


@pytest.fixture(scope="module")
def pretrained(small_shards, tmp_path_factory):
    run = tmp_path_factory.mktemp("pretrained") / "run"
    pretrain(PretrainSettings(shards=(small_shards,), out=run, steps=1, gap_marks=2, target_tokens=12, **TINY))
    return run


def test_a_pretrained_model_adds_only_its_marks_to_its_transformers_files(pretrained):
    model = resolve_model(pretrained)
    assert read_decoding(model) == dataclasses.replace(decoding_from_transformers(model), gap_marks=2)
    assert "begin the input with the ids [2, 2]" in (pretrained / "model/README.md").read_text()
    # The releases without gap marks refuse any version but 1.
    assert json.loads((pretrained / "model/decoding.json").read_text())["format_version"] > 1


def test_fine_tuning_calibration_and_sweeps_inherit_the_marks(pretrained, tmp_path):
    values = QUICK | {"dataset": DATA, "steps": 1, "target_tokens": 6}
    finetune(FinetuneSettings(init=pretrained, out=tmp_path / "tuned", **values))
    calibrate(CalibrateSettings(init=tmp_path / "tuned", out=tmp_path / "calibrated", candidates=2, **values))
    assert read_decoding(resolve_model(tmp_path / "calibrated")).gap_marks == 2
    finetune(FinetuneSettings(init=pretrained, out=tmp_path / "plain", gap_marks=0, **values))
    assert read_decoding(resolve_model(tmp_path / "plain")).gap_marks == 0

    untrained = {"datasets": DATA, "init": (str(pretrained),), "examples": (0,), "target_tokens": 6}
    for name, grid, expected in (("inherited", (), [2]), ("varied", ("gap-marks=0,1",), [0, 1])):
        sweep(SweepSettings(out=tmp_path / name, grid=grid, **untrained))
        cells = [RunFolder(str(cell)) for cell in sorted((tmp_path / name).glob("*/*/examples-0*"))]
        assert [cell.derived_values["start"]["decoding"]["gap_marks"] for cell in cells] == expected


def test_marks_that_cannot_work_are_refused(starts, tmp_path):
    with pytest.raises(GapsumError, match="no token that could mark a gap"):
        Summarizer(save_stock(tmp_path / "unmarked", "bart", []), gap_marks=1)
    with pytest.raises(GapsumError, match="over half of the 8 tokens"):
        Summarizer(starts["pegasus"], gap_marks=5, input_tokens=8)
    with pytest.raises(GapsumError, match="take 6 of the 6 input tokens"):
        Summarizer(starts["t5"], gap_marks=2, input_tokens=6)
    with pytest.raises(GapsumError, match="--gap-marks does not apply to openai:x"):
        Summarizer("openai:x", gap_marks=1)
    for system in ("bertsum-abs", "bertsum-ext"):
        with pytest.raises(GapsumError, match="--gap-marks does not apply"):
            FinetuneSettings(dataset="none", out="none", system=system, gap_marks=1)
    with pytest.raises(GapsumError, match="never sees a gap mark"):
        PretrainSettings(shards=("none",), out="none", strategy="none", gap_marks=1)
