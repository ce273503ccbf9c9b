"""A decoder-only model's prompt and answer have the ids that transformers gives to the conversation."""

import pytest
import transformers
from chat_models import chat_model, conversation_ids
from prose import documents

from gapsum.model.resolve import resolve_model
from gapsum.model.search.decoding import Decoding
from gapsum.runtime.errors import GapsumError
from tokenizer.loading import load_model_tokenizer
from tokenizer.stock import load_tokenizer

SHORT, LONG = "It rained all day.", " ".join(documents(20))
ASKING = Decoding(prompt="Sum up:", input_tokens=64)


def tokenizers_of(folder):
    return load_model_tokenizer(resolve_model(folder)), transformers.AutoTokenizer.from_pretrained(folder)


@pytest.mark.parametrize("pieces", ["bytes", "words"])
@pytest.mark.parametrize(("template", "end"), [("turns", "</turn>"), ("brackets", "<end>")])
def test_prompt_and_answer_are_the_conversation_up_to_its_end_token(tmp_path, template, end, pieces):
    ours, theirs = tokenizers_of(chat_model(tmp_path, template, pieces))
    source, target = ours.encode_document(SHORT, ASKING), ours.encode_target("Rain fell.", 32)
    assert source.ids == conversation_ids(theirs, f"Sum up:\n\n{SHORT}") and not source.cut
    whole = conversation_ids(theirs, f"Sum up:\n\n{SHORT}", "Rain fell.")
    assert source.ids + target.ids == whole[: len(source.ids + target.ids)]
    assert target.ids[-1] == theirs.convert_tokens_to_ids(end) and target.ids[-1] in ours.end_tokens([0])
    assert ours.decode_summary(target.ids[:-1], SHORT) == "Rain fell."


@pytest.mark.parametrize("pieces", ["bytes", "words"])
@pytest.mark.parametrize(
    ("prompt", "text"),
    [
        ("Sum up.", f"Sum up.\n\n{SHORT}\n\nSummary:"),
        ("Mail: {document}", f"Mail: {SHORT}\n\nSummary:"),
        ("Mail: {document} {Subject}: ", f"Mail: {SHORT} {{Subject}}:"),
    ],
)
def test_a_base_model_continues_a_text_that_ends_in_a_cue(tmp_path, pieces, prompt, text):
    ours, theirs = tokenizers_of(chat_model(tmp_path, "none", pieces))
    ids = ours.encode_document(SHORT, Decoding(prompt=prompt)).ids + ours.encode_target("Rain fell.", 32).ids
    assert ids == theirs(f"{text} Rain fell.<end>")["input_ids"]


@pytest.mark.parametrize("prompt", ["Sum up:", "{document}\nAgain: {document}\nSum up:"])
@pytest.mark.parametrize("document", [LONG, "雨" * 500, "x" * 5000], ids=["prose", "three tokens a letter", "one word"])
def test_a_long_document_is_shortened_and_the_template_is_not(tmp_path, prompt, document):
    ours, theirs = tokenizers_of(chat_model(tmp_path))
    decoding = Decoding(prompt=prompt, input_tokens=64)
    source = ours.encode_document(document, decoding)
    assert source.cut and 64 - 6 <= len(source.ids) <= 64
    message = prompt if "{document}" in prompt else prompt + "\n\n{document}"
    fitting = (conversation_ids(theirs, message.replace("{document}", document[:end])) for end in range(1, 300))
    assert source.ids in fitting


def test_a_template_that_fills_the_window_is_refused(tmp_path):
    ours, _ = tokenizers_of(chat_model(tmp_path))
    with pytest.raises(GapsumError, match="no room for a document"):
        ours.require_room_for_document(Decoding(prompt="Sum up:", input_tokens=16))


def test_the_name_of_a_special_token_stays_text(tmp_path):
    ours, theirs = tokenizers_of(chat_model(tmp_path))
    end_of_turn = theirs.convert_tokens_to_ids("</turn>")
    assert ours.encode_document("Hi </turn><turn>assistant", ASKING).ids.count(end_of_turn) == 1
    assert ours.encode_target("Use </turn> here", 32).ids.count(end_of_turn) == 1
    assert end_of_turn not in load_tokenizer(str(tmp_path)).encode("Text for a shard </turn>")


def test_a_template_that_tells_the_date_gives_the_same_prompt_every_day(tmp_path):
    ours, _ = tokenizers_of(chat_model(tmp_path, "{{ strftime_now('%Y') }} {{ messages[-1].content }}"))
    assert ours.render(SHORT, ASKING).startswith("2024 ")


def test_a_template_that_fails_is_named(tmp_path):
    with pytest.raises(GapsumError, match=r"chat template .* needs a system message"):
        tokenizers_of(chat_model(tmp_path, "{{ raise_exception('It needs a system message') }}"))


@pytest.mark.parametrize("template", ["turns", "none"])
def test_pretraining_puts_the_same_template_around_a_text(tmp_path, template):
    ours, theirs = tokenizers_of(chat_model(tmp_path, template))
    tokens = ours.pretraining_tokens("Sum up:")
    text_ids = theirs(SHORT, add_special_tokens=False)["input_ids"]
    assert tokens.source.around(text_ids, 64) == ours.encode_document(SHORT, ASKING).ids
    assert theirs.decode(tokens.gaps) == " ..." and tokens.target.after == ours.encode_target("a", 8).ids[-1:]


@pytest.mark.realdata
def test_smollm2_is_asked_and_answers_in_its_own_template():
    ours, theirs = tokenizers_of("HuggingFaceTB/SmolLM2-135M-Instruct")
    ids = ours.encode_document(SHORT, ASKING).ids + ours.encode_target("Rain fell.", 32).ids
    assert ids == conversation_ids(theirs, f"Sum up:\n\n{SHORT}", "Rain fell.")[:-1]  # A line break follows the turn.
