"""What a model reads of a document that overflows its window, and what a row says of that."""

import pytest
from prose import documents
from seq2seq_folders import END, generated, random_seq2seq, save_with_letters
from small_models import TEXTS, bare

from finetune import Summarizer, SummarizeSettings, summarize
from finetune.models.long_documents import select_text
from finetune.summarizing.batch.command import resolve_defaults
from gapsum import GapsumError
from gapsum.io import formats
from gapsum.model import searcher
from gapsum.model.resolve import resolve_model
from tokenizer.loading import load_model_tokenizer

OPENING = "The board met on Monday. All members came. "
# No word of these occurs twice, so none is a topic.
FILLER = "".join(f"Item{number} note{number} page{number}. " for number in range(300))
LATE_TOPIC = "The merger with Acme was approved. Acme wants the merger by June. Staff fear the Acme merger. "


def count_words(text):
    return len(text.split())


def test_the_opening_and_a_topic_at_the_very_end_are_both_read():
    chosen = select_text(OPENING + FILLER + LATE_TOPIC, 30, count_words, "en")
    assert chosen.startswith(OPENING)
    assert "The merger with Acme was approved." in chosen
    assert 27 < count_words(chosen) <= 30


def test_a_second_topic_is_preferred_to_more_of_the_first():
    repeated = "".join(f"Acme merger talks{number} went{number}. " for number in range(12))
    chosen = select_text(FILLER + repeated + "Flood damage grew fast. Flood damage costs more.", 32, count_words, "en")
    assert "Acme merger" in chosen and "Flood damage" in chosen


@pytest.mark.parametrize(
    "document",
    [FILLER.replace(".", "") + LATE_TOPIC.replace(".", "") * 3, "天地玄黄。" * 400 + "Acme合并获得批准。" * 3],
    ids=["no full stops", "no spaces"],
)
def test_any_text_is_read_to_its_end(document):
    chosen = select_text(document, 180, len, "en")
    assert "Acme" in chosen and 120 < len(chosen) <= 180


@pytest.mark.parametrize("document", ["Heading\n\n" + "word " * 98, ("talk " * 55 + "\n\n") * 30])
def test_passages_that_nearly_fill_the_window_leave_no_room_unused(document):
    assert 90 < count_words(select_text(document + LATE_TOPIC, 100, count_words, "en")) <= 100


def test_line_breaks_that_are_tokens_do_not_overflow_the_window():
    def count_tokens(text):
        return count_words(text) + text.strip().count("\n")

    chosen = select_text(FILLER.replace(". ", ".\n\n"), 30, count_tokens, "en")
    assert 25 < count_tokens(chosen) <= 30


@pytest.fixture
def sources(monkeypatch):
    """The ids that the model is given."""
    seen, generate = [], searcher.TorchSearcher.generate

    def noting(searcher, batch, min_tokens):
        seen.extend(batch)
        return generate(searcher, batch, min_tokens)

    monkeypatch.setattr(searcher.TorchSearcher, "generate", noting)
    return seen


@pytest.mark.parametrize("cut", [None, True])
def test_a_row_says_how_much_the_model_was_given(pegasus, sources, cut):
    document, codec = " ".join(documents(30)), load_model_tokenizer(resolve_model(pegasus))
    settings = SummarizeSettings(model=pegasus, file=[{"document": document}], input_tokens=100, cut=cut)
    (row,), (source,) = list(summarize(settings)), sources
    read = bare(codec.decode(source))
    assert 80 < len(source) <= 100
    assert bare(document).startswith(read) == bool(cut)
    assert row["share_read"] == pytest.approx(len(read) / len(bare(document)), rel=0.01)


def test_documents_that_fit_and_two_stages_are_read_whole(pegasus):
    file = [{"document": text} for text in (TEXTS[0], "", " ".join(documents(9)))]
    rows = summarize(SummarizeSettings(model=pegasus, file=file, input_tokens=60, target_tokens=8, two_stage=True))
    assert [row["share_read"] for row in rows] == [1, 1, 1]
    with pytest.raises(GapsumError, match="Give one of them"):
        Summarizer(pegasus, cut=True, two_stage=True)


@pytest.mark.parametrize("forced_end", [None, END])
@pytest.mark.parametrize("candidates", [None, 1])
def test_a_summary_hits_its_limit_where_generate_would_go_on(tmp_path, forced_end, candidates):
    model, limit = random_seq2seq("bart", eagerness=2.0), 4
    save_with_letters(model, tmp_path, forced_eos_token_id=forced_end)
    sources = [load_model_tokenizer(resolve_model(tmp_path)).encode_source(text, 64).ids for text in TEXTS]
    lengths = list(map(len, generated(model, sources, max_length=30, forced_eos_token_id=None)))
    given = {"target_tokens": limit, "candidates": candidates, "cut": True}
    rows = summarize(SummarizeSettings(model=tmp_path, file=[{"document": text} for text in TEXTS], **given))
    room = limit - 1 if forced_end else limit  # A forced end token takes the last place.
    assert [row["hit_length_limit"] for row in rows] == [length >= room for length in lengths]
    assert min(lengths) < room <= max(lengths)


@pytest.mark.parametrize(("stored", "expected"), [({}, (False, "consensus")), ({"cut": True}, (True, "consensus"))])
def test_a_job_continues_with_the_way_of_reading_that_it_began_with(pegasus, tmp_path, stored, expected):
    given = {"model": pegasus, "out": tmp_path / "rows.jsonl", "candidates": 2}
    summarize(SummarizeSettings(file=[{"document": TEXTS[0]}], **given, **stored))
    continued = resolve_defaults(SummarizeSettings(file="more.jsonl", **given))
    assert (continued.cut, continued.choose) == expected
    with pytest.raises(GapsumError, match="cut"):
        resolve_defaults(SummarizeSettings(file="more.jsonl", cut=not expected[0], **given))


def test_a_job_of_format_version_1_cut_and_chose_the_likeliest():
    settings = {"model": "runs/a", "two_stage": False, "windows": None, "candidates": 4, "choose": None}
    formats.SUMMARIES_JOB.check(
        "job", job := {"format": "gapsum-summaries-job", "format_version": 1, "settings": settings}
    )
    assert (job["settings"]["cut"], job["settings"]["choose"]) == (True, "likelihood")


def test_only_known_data_sets_are_cut_by_default():
    def is_cut(file, **given):
        return resolve_defaults(SummarizeSettings(model="org/model", file=file, **given)).cut

    assert is_cut("xsum")
    assert not any([is_cut("xsum.jsonl"), is_cut("xsum", cut=False), is_cut("xsum", two_stage=True)])


def test_a_topic_is_recognized_in_turkish_capitals():
    assert "IRMAK KIYISI TAŞTI." in select_text(
        FILLER + "IRMAK KIYISI TAŞTI. Ve ırmak kıyısı taştı.", 12, count_words, "tr"
    )
