"""A decoder-only model's prompt and answer have the ids that transformers gives to the conversation."""

import re
from types import SimpleNamespace

import numpy as np
import pytest
import transformers
from chat_models import chat_model, conversation_ids
from prose import documents

from gapsum.model.resolve import resolve_model
from gapsum.model.search.decoding import Decoding
from gapsum.runtime.errors import GapsumError
from pretrain.gaps.masking import Masker, MaskingObjective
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


def template_of(user, assistant, cue):
    """Return a template from the text of a user's turn and of the model's, with @ for the message, and of its cue."""
    user, assistant = (turn.replace("@", "{{ m.content }}") for turn in (user, assistant))
    turns = (
        "{% for m in messages %}{% if m.role == 'user' %}" + user + "{% else %}" + assistant + "{% endif %}{% endfor %}"
    )
    return turns + "{% if add_generation_prompt %}{{ " + repr(cue) + " }}{% endif %}"


THINKING_DONE = "<think>\n\n</think>\n\n"
# Each has the shape of a real template, its special and its ordinary added tokens, and the text that is trained on.
FAMILIES = {
    "llama2": (template_of("<s>[INST] @ [/INST]", " @ <end>", ""), [], [], "<s>[INST] Q [/INST] Rain fell.<end>"),
    "phi3": (
        template_of("<|user|>@<|end|>", "<|assistant|>@<|end|><end>", "<|assistant|>"),
        ["<|user|>", "<|assistant|>", "<|end|>"],
        [],
        "<|user|>Q<|end|><|assistant|>Rain fell.<|end|>",
    ),
    "qwen3-instruct": (
        template_of("<turn>@</turn>", f"<turn>{THINKING_DONE}@</turn>", "<turn>"),
        [],
        ["<think>", "</think>"],
        "<turn>Q</turn><turn>Rain fell.</turn>",
    ),
    "deepseek-r1": (
        template_of("<User>@", "<Assistant>@<end>", "<Assistant><think>\n"),
        [],
        ["<User>", "<Assistant>", "<think>", "</think>"],
        f"<User>Q<Assistant>{THINKING_DONE}Rain fell.<end>",
    ),
    "gpt-oss": (
        template_of("<turn>@</turn>", "<turn>assistant<|channel|>final<|message|>@<|return|>", "<turn>assistant"),
        ["<|channel|>", "<|message|>", "<|return|>"],
        [],
        "<turn>Q</turn><turn>assistant<|channel|>final<|message|>Rain fell.<|return|>",
    ),
    "chatml-not-special": (
        template_of("<|im_start|>@<|im_end|>", "<|im_start|>@<|im_end|>", "<|im_start|>"),
        [],
        ["<|im_start|>", "<|im_end|>"],
        "<|im_start|>Q<|im_end|><|im_start|>Rain fell.<|im_end|>",
    ),
}


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_is_trained_on_its_own_format(tmp_path, family):
    template, special, ordinary, text = FAMILIES[family]
    ours, theirs = tokenizers_of(chat_model(tmp_path, template, special=special, ordinary=ordinary))
    source, target = ours.encode_document("Q", Decoding(prompt="{document}")), ours.encode_target("Rain fell.", 32)
    assert source.ids + target.ids == theirs(text, add_special_tokens=False)["input_ids"]

    markup = theirs.decode(source.ids[:1] + target.ids[-1:])
    assert ours.encode_target(markup, 64).ids.count(target.ids[-1]) == 1
    assert ours.encode_document(markup, ASKING).ids.count(source.ids[0]) == source.ids.count(source.ids[0])


def test_a_model_that_is_being_trained_keeps_a_cut_off_answer_although_its_template_reasons(tmp_path):
    template, _, ordinary, _ = FAMILIES["deepseek-r1"]
    ours, _ = tokenizers_of(chat_model(tmp_path, template, ordinary=ordinary))
    assert ours.decode_cut_off_summary(ours.encode_target("Rain fell on", 32).ids[:-1], SHORT) == "Rain fell on"


def test_of_several_templates_the_default_is_used_and_saved(tmp_path):
    theirs = transformers.AutoTokenizer.from_pretrained(chat_model(tmp_path / "model"))
    expected = conversation_ids(theirs, f"Sum up:\n\n{SHORT}")
    theirs.chat_template = {"tool_use": "Tools: {{ messages[0].content }}", "default": theirs.chat_template}
    theirs.save_pretrained(tmp_path / "model")
    ours, _ = tokenizers_of(tmp_path / "model")
    ours.save(str(tmp_path / "saved"), None)
    saved = transformers.AutoTokenizer.from_pretrained(tmp_path / "saved")
    assert ours.encode_document(SHORT, ASKING).ids == expected == conversation_ids(saved, f"Sum up:\n\n{SHORT}")


def test_a_token_without_an_embedding_is_spelled_out_in_a_text_and_refused_in_the_template(tmp_path):
    theirs = transformers.AutoTokenizer.from_pretrained(chat_model(tmp_path))
    rows = len(theirs)
    theirs.add_tokens(["Acme"])
    theirs.save_pretrained(tmp_path)
    ours, _ = tokenizers_of(tmp_path)
    assert max(ours.encode_document("Acme won.", ASKING).ids + ours.encode_target("Acme", 16).ids) < rows
    with pytest.raises(GapsumError, match="no embedding for Acme"):
        ours.require_room_for_document(Decoding(prompt="Is it about Acme?"))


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
    for_lists_of_parts = "{% for part in messages[0].content %}{{ part.text }}{% endfor %}"
    with pytest.raises(GapsumError, match="leaves out the text"):
        tokenizers_of(chat_model(tmp_path, for_lists_of_parts))


@pytest.mark.parametrize("template", ["turns", "none"])
def test_pretraining_puts_the_same_template_around_a_text(tmp_path, template):
    ours, theirs = tokenizers_of(chat_model(tmp_path, template))
    tokens = ours.pretraining_tokens("Sum up:")
    text_ids = theirs(SHORT, add_special_tokens=False)["input_ids"]
    assert tokens.source.around(text_ids, 64) == ours.encode_document(SHORT, ASKING).ids
    assert theirs.decode(tokens.gaps) == " ..." and tokens.target.after == ours.encode_target("a", 8).ids[-1:]


def pretraining_ids(folder, prompt, sentences, kept_share):
    """Return the source and the target of a text whose first sentence is its gap."""
    stock, marks = load_tokenizer(str(folder)), load_model_tokenizer(resolve_model(folder)).pretraining_tokens(prompt)
    ids = stock.encode_batch(sentences)
    example = SimpleNamespace(tokens=np.concatenate(ids), sentence_lengths=[*map(len, ids)])
    objective = MaskingObjective(strategy="lead", ratios=(0.5,), kept_share=kept_share)
    pair = Masker(objective, stock.word_starts(), marks=marks)(example, True, np.random.default_rng(0)).pair
    return pair.source.tolist(), pair.target.tolist()


@pytest.mark.parametrize("pieces", ["bytes", "words"])
@pytest.mark.parametrize("prompt", ["Sum up:", "Mail: {document}"])
@pytest.mark.parametrize("template", ["turns", "brackets", "none"])
def test_a_pretraining_example_has_the_ids_of_fine_tuning(tmp_path, template, prompt, pieces):
    ours, theirs = tokenizers_of(chat_model(tmp_path, template, pieces))
    vocabulary = theirs.get_vocab()
    word = min(name[1:] for name in vocabulary if re.fullmatch("[Ġ▁][a-z]{2,}", name) and name[1:] in vocabulary)
    sentences = [f"{word} dive.", "Ge va dive."]
    source, target = pretraining_ids(tmp_path, prompt, sentences, kept_share=1.0)
    assert source == ours.encode_document(" ".join(sentences), Decoding(prompt=prompt)).ids
    assert target == ours.encode_target(sentences[0], 32).ids


@pytest.mark.realdata
def test_smollm2_is_asked_and_answers_in_its_own_template():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    ours, theirs = tokenizers_of(name)
    ids = ours.encode_document(SHORT, ASKING).ids + ours.encode_target("Rain fell.", 32).ids
    assert ids == conversation_ids(theirs, f"Sum up:\n\n{SHORT}", "Rain fell.")[:-1]  # A line break follows the turn.

    source, target = pretraining_ids(name, "Sum up:", ["The roads closed.", SHORT], kept_share=0.0)
    assert source + target == conversation_ids(theirs, f"Sum up:\n\n… {SHORT}", "The roads closed.")[:-1]
    assert source == ours.encode_document(SHORT, Decoding(prompt="Sum up:", gap_marks=1)).ids
