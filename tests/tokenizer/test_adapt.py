"""The three methods of `tokenizer adapt`, on every kind of model, against what transformers makes of the result."""

import functools
import json

import pytest
import torch
import transformers
from adaptable import KINDS, save_adaptable
from prose import documents, write_corpus
from small_models import own_model

from finetune.models.decoding import read_decoding
from gapsum.model.resolve import resolve_model
from gapsum.runtime.errors import GapsumError
from tokenizer import Tokenizer, TokenizerSettings, train_tokenizer
from tokenizer.adapting.adapt import write_adapted_model
from tokenizer.adapting.rows import transfer_rows
from tokenizer.files import schema
from tokenizer.stock import load_tokenizer

OWN_KINDS = ("pegasus", "modern", "pegasus-bpe")
ALL_KINDS = (*KINDS, *OWN_KINDS)
FAMILIAR = documents(2, seed=5)
# No old vocabulary has a piece for "Ö" or for "ø", and none has the frequent word.
FOREIGN = [text.replace("o", "ø").replace("B", "Ö").replace(".", " zabuzabuza.") for text in documents(250, seed=6)]
TEXTS = {"trim": FAMILIAR, "extend": FOREIGN, "replace": FOREIGN}


@pytest.fixture(scope="module")
def original(tmp_path_factory, small_tokenizer):
    @functools.cache
    def original(kind):
        folder = tmp_path_factory.mktemp(kind) / "model"
        if kind in KINDS:
            return save_adaptable(kind, folder)
        if kind == "pegasus-bpe":
            corpus = write_corpus(folder.parent / "corpus.jsonl", 300)
            train_tokenizer(TokenizerSettings(corpus=corpus, out=folder.parent / "bpe", vocab_size=1000, kind="bpe"))
            return own_model(folder, folder.parent / "bpe")
        return own_model(folder, small_tokenizer, kind)

    return original


def adapt(model, texts, folder, method, max_size=None):
    folder.mkdir(exist_ok=True)
    return write_adapted_model(resolve_model(model), texts, str(folder), method=method, max_size=max_size, seed=0)


@pytest.fixture(scope="module")
def adapted(tmp_path_factory, original):
    @functools.cache
    def adapted(kind, method):
        folder = tmp_path_factory.mktemp(f"{kind}-{method}")
        return folder, adapt(original(kind), TEXTS[method], folder, method)

    return adapted


@functools.cache
def load(folder):
    model, loading = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder, output_loading_info=True, dtype="auto")
    assert not loading["missing_keys"] and not loading["unexpected_keys"]
    return model.eval(), transformers.AutoTokenizer.from_pretrained(folder)


def logits_by_piece(folder, text):
    model, tokenizer = load(folder)
    ids = tokenizer(text, return_tensors="pt")["input_ids"][:, :60]
    with torch.no_grad():
        logits = model(input_ids=ids, decoder_input_ids=ids).logits[0]
    return {piece: logits[:, id] for piece, id in tokenizer.get_vocab().items()}


def tensors_by_id(model):
    """The embeddings of both sides, the output layer and any bias, each with a row for each id."""
    sides = [side.get_input_embeddings().weight for side in (model.get_encoder(), model.get_decoder())]
    bias = [model.final_logits_bias.T] if hasattr(model, "final_logits_bias") else []
    return [*sides, model.get_output_embeddings().weight, *bias]


@pytest.mark.parametrize("kind", ALL_KINDS)
def test_trim_splits_the_corpus_alike_and_keeps_its_logits(kind, original, adapted):
    folder, report = adapted(kind, "trim")
    (_, old_tokenizer), (model, tokenizer) = load(original(kind)), load(folder)
    assert len(tokenizer) == report.size == len(model.get_input_embeddings().weight) < 0.9 * len(old_tokenizer)
    for text in FAMILIAR:
        assert tokenizer.tokenize(text) == old_tokenizer.tokenize(text)
    before, after = logits_by_piece(original(kind), FAMILIAR[0]), logits_by_piece(folder, FAMILIAR[0])
    torch.testing.assert_close(after, {piece: before[piece] for piece in after})
    assert (report.copied_share, report.tokens) == (1, report.old_tokens)

    # The alphabet stays, so other text only takes more tokens.
    other = "Quixy ß ж: " + documents(1, seed=9)[0]
    assert tokenizer.decode(tokenizer.encode(other)) == old_tokenizer.decode(old_tokenizer.encode(other))


@pytest.mark.parametrize(("kind", "separator"), [("bart", "\xa0"), ("t5gemma", "\t"), ("t5", "</s>")])
def test_trim_splits_alike_in_shards_and_in_transformers_whatever_separates_words(kind, separator, original, tmp_path):
    text = separator.join(FAMILIAR[0].split())
    adapt(original(kind), [text], tmp_path, "trim")
    assert load(tmp_path)[1].tokenize(text) == load(original(kind))[1].tokenize(text)
    old, new = load_tokenizer(str(original(kind))), load_tokenizer(str(tmp_path))
    assert new.pieces(new.encode(text)) == old.pieces(old.encode(text))


@pytest.mark.parametrize("kind", ALL_KINDS)
def test_extend_keeps_every_id_and_adds_characters_and_frequent_words(kind, original, adapted):
    folder, report = adapted(kind, "extend")
    (old_model, old_tokenizer), (model, tokenizer) = load(original(kind)), load(folder)
    assert old_tokenizer.get_vocab().items() < tokenizer.get_vocab().items()
    for old_rows, rows in zip(tensors_by_id(old_model), tensors_by_id(model), strict=True):
        assert torch.equal(rows[: len(old_tokenizer)], old_rows[: len(old_tokenizer)]) and len(rows) == len(tokenizer)
    assert tokenizer.decode(tokenizer.encode("Öl før"), skip_special_tokens=True).strip() == "Öl før"
    assert report.lost_rate == 0

    word, parts = (each.encode(" zabuzabuza", add_special_tokens=False) for each in (tokenizer, old_tokenizer))
    assert len(word) == 1 < len(parts)
    for old_rows, rows in zip(tensors_by_id(old_model), tensors_by_id(model), strict=True):
        torch.testing.assert_close(rows[word[0]], old_rows[parts].mean(0))


@pytest.mark.parametrize("kind", ALL_KINDS)
def test_replace_starts_each_word_from_the_mean_of_its_old_pieces(kind, original, adapted):
    folder, report = adapted(kind, "replace")
    (old_model, old_tokenizer), (model, tokenizer) = load(original(kind)), load(folder)
    assert json.loads((folder / "tokenizer.json").read_text())["model"]["type"] == "Unigram"
    assert report.tokens < report.old_tokens
    text = FOREIGN[0].replace("\n", " ")
    assert tokenizer.decode(tokenizer.encode(text), skip_special_tokens=True).strip() == text

    old_ids, averaged = old_tokenizer.get_vocab(), 0
    for piece, id in tokenizer.get_vocab().items():
        if piece in old_tokenizer.all_special_tokens or (piece in old_ids and piece.isascii()):
            parts = [old_ids[piece]]
        elif piece.startswith("▁") and piece[1:].isalpha() and piece not in old_ids:
            parts = old_tokenizer.encode(" " + piece[1:], add_special_tokens=False)
            parts = [part for part in parts if part != old_tokenizer.unk_token_id]
        else:
            continue
        averaged += len(parts) > 1
        for old_rows, rows in zip(tensors_by_id(old_model), tensors_by_id(model), strict=True):
            torch.testing.assert_close(rows[id], old_rows[parts].mean(0), msg=piece)
    assert averaged > 50


@pytest.mark.parametrize("method", TEXTS)
@pytest.mark.parametrize("kind", ALL_KINDS)
def test_special_tokens_keep_their_roles_and_tied_matrices_their_ties(kind, method, original, adapted):
    def described(folder):
        model, tokenizer = load(folder)
        name = tokenizer.convert_ids_to_tokens
        roles = [
            name(id)
            for config in (model.config, model.generation_config)
            for key in ("decoder_start_token_id", "bos_token_id", "eos_token_id", "pad_token_id")
            if (id := getattr(config, key, None)) is not None
        ]
        around = tokenizer("", text_target="")
        ours = load_tokenizer(str(folder))
        gaps = [] if isinstance(ours, Tokenizer) else name(list(ours.marks("", ours.size).gaps))
        matrices = [tensor.data_ptr() for tensor in tensors_by_id(model)]
        ties = [matrices.index(matrix) for matrix in matrices]
        return roles, name(around["input_ids"]), name(around["labels"]), gaps, set(tokenizer.all_special_tokens), ties

    assert described(adapted(kind, method)[0]) == described(original(kind))


@pytest.mark.parametrize("method", TEXTS)
@pytest.mark.parametrize("kind", OWN_KINDS)
def test_a_pegasus_layout_stays_one_that_gapsum_and_transformers_read_alike(kind, method, adapted):
    folder, _ = adapted(kind, method)
    ours, (_, theirs) = Tokenizer.load(folder), load(folder)
    assert resolve_model(folder).architecture.vocab_size == ours.size
    for text in TEXTS[method][:6]:
        assert ours.encode(text) == theirs.encode(text, add_special_tokens=False)


def test_the_shares_count_the_tokens_of_the_corpus_by_the_origin_of_their_rows(original, adapted):
    folder, report = adapted("t5", "replace")
    (_, old_tokenizer), (_, tokenizer) = load(original("t5")), load(folder)
    tokens = [id for text in FOREIGN for id in tokenizer.encode(text, add_special_tokens=False)]
    pieces, old_pieces = tokenizer.convert_ids_to_tokens(tokens), old_tokenizer.get_vocab()
    # A piece such as "▁Ö" gets the very row of "▁", and still has to be trained.
    is_copy = [piece in old_pieces for piece in pieces]
    is_drawn = [set(piece) <= set("Öø") for piece in pieces]
    assert report.tokens == len(tokens)
    assert report.copied_share == pytest.approx(sum(is_copy) / len(tokens))
    assert report.drawn_share == pytest.approx(sum(is_drawn) / len(tokens)) and report.drawn_share > 0
    assert report.copied_share + report.averaged_share + report.drawn_share == pytest.approx(1)


@pytest.mark.parametrize("kind", ["t5", "pegasus"])  # Only the second has a normalizer.
def test_extend_can_write_decomposed_accents(kind, original, tmp_path):
    text = "ba O\u0308l ko"
    report = adapt(original(kind), [text], tmp_path, "extend")
    tokenizer = load(tmp_path)[1]
    assert tokenizer.unk_token_id not in tokenizer.encode(text) and report.lost_rate == 0


def test_the_end_of_a_word_gets_no_space_before_it(original, tmp_path):
    adapt(original("t5"), [text.replace(" ", "QX ") for text in FOREIGN], tmp_path, "extend")
    (old_model, old_tokenizer), (model, tokenizer) = load(original("t5")), load(tmp_path)
    expected = old_model.shared.weight[old_tokenizer.convert_tokens_to_ids(["Q", "X"])].mean(0)
    torch.testing.assert_close(model.shared.weight[tokenizer.get_vocab()["QX"]], expected)


def test_drawn_rows_have_the_mean_and_the_deviation_of_each_column():
    means, deviations = torch.tensor([0.0, 5.0, -3.0]), torch.tensor([1.0, 0.1, 4.0])
    matrix = means + deviations * torch.randn(5000, 3, generator=torch.Generator().manual_seed(0))
    rows = transfer_rows(matrix, [[]] * 5000 + [[7]], torch.Generator().manual_seed(1))
    assert ((rows[:-1].mean(0) - means).abs() < 0.1 * deviations).all()
    assert ((rows[:-1].std(0) / deviations - 1).abs() < 0.1).all()
    assert torch.equal(rows[-1], matrix[7])


@pytest.mark.parametrize("kind", ["t5", "bart", "t5gemma", "pegasus-bpe"])
@pytest.mark.parametrize(("method", "change"), [("trim", -60), ("extend", 25), ("replace", -60)])
def test_vocab_size_is_the_most_ids(kind, method, change, original, adapted, tmp_path):
    _, usual = adapted(kind, method)
    limit = (usual.old_size if method == "extend" else usual.size) + change
    report = adapt(original(kind), TEXTS[method], tmp_path, method, limit)
    (_, old_tokenizer), (_, tokenizer) = load(original(kind)), load(tmp_path)
    assert limit - 3 <= len(tokenizer) == report.size <= limit
    assert tokenizer.unk_token_id not in tokenizer.encode(TEXTS[method][0])
    assert set(old_tokenizer.all_special_tokens) <= tokenizer.get_vocab().keys()


@pytest.mark.parametrize("method", TEXTS)
def test_a_size_that_leaves_no_room_for_the_alphabet_is_refused(method, original, tmp_path):
    with pytest.raises(GapsumError, match="--vocab-size 30 is too small"):
        adapt(original("t5"), FOREIGN, tmp_path, method, 30)


def test_a_model_with_other_embeddings_is_refused(original, tmp_path):
    tokenizer = load(original("bart"))[1]
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    sides = [transformers.RobertaConfig(vocab_size=len(tokenizer), **sizes) for _ in range(2)]
    config = transformers.EncoderDecoderConfig.from_encoder_decoder_configs(*sides)
    transformers.EncoderDecoderModel(config).save_pretrained(tmp_path / "start")
    tokenizer.save_pretrained(tmp_path / "start")
    with pytest.raises(GapsumError, match="'encoder-decoder' cannot be adapted"):
        adapt(tmp_path / "start", FAMILIAR, tmp_path / "out", "trim")


def test_trim_keeps_the_prefix_and_renumbers_forbidden_tokens(tmp_path):
    start = save_adaptable("t5", tmp_path / "start", torch.bfloat16)
    old_tokenizer = transformers.AutoTokenizer.from_pretrained(start)
    used, unused = old_tokenizer.tokenize(FAMILIAR[0])[:2], old_tokenizer.get_vocab()["▁unused"]
    used_ids = old_tokenizer.convert_tokens_to_ids(used)
    forbidden = {"bad_words_ids": [used_ids, [used_ids[0], unused]], "suppress_tokens": [unused, used_ids[1]]}
    (start / "generation_config.json").write_text(json.dumps(forbidden | {"num_beams": 3}))

    adapt(start, FAMILIAR, tmp_path / "out", "trim")
    model, tokenizer = load(tmp_path / "out")
    new_ids, generation = tokenizer.convert_tokens_to_ids(used), model.generation_config
    assert new_ids != used_ids
    assert (generation.bad_words_ids, generation.suppress_tokens, generation.num_beams) == ([new_ids], new_ids[1:], 3)
    assert tokenizer.tokenize("summarize: ") == ["▁summarize", ":"] and "▁unused" not in tokenizer.get_vocab()
    assert model.dtype == model.shared.weight.dtype == torch.bfloat16


@pytest.mark.parametrize("method", TEXTS)
@pytest.mark.parametrize("kind", ["t5", "bart", "pegasus"])
def test_tokens_that_the_owner_added_keep_their_rows(kind, method, original, tmp_path):
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(original(kind))
    tokenizer = transformers.AutoTokenizer.from_pretrained(original(kind))
    tokenizer.add_tokens(["<TOPIC>"], special_tokens=True)
    tokenizer.add_tokens(["covid19"])
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    model.save_pretrained(tmp_path / "start")
    tokenizer.save_pretrained(tmp_path / "start")

    adapt(tmp_path / "start", TEXTS[method], tmp_path / "out", method)
    new_model, new_tokenizer = load(tmp_path / "out")
    for token in ("<TOPIC>", "covid19"):
        id = new_tokenizer.get_vocab()[token]
        assert id in load_tokenizer(str(tmp_path / "out")).encode(f"ba {token} ko")
        assert torch.equal(tensors_by_id(new_model)[0][id], tensors_by_id(model)[0][tokenizer.get_vocab()[token]])


@pytest.mark.parametrize("method", TEXTS)
def test_googles_line_breaks_stay_with_googles_pieces(method, small_tokenizer, tmp_path):
    model = schema.ModelProto.FromString((small_tokenizer / "spiece.model").read_bytes())
    for piece in model.pieces[4:]:
        piece.score += 0.001  # Only gapsum rounds its scores.
    Tokenizer(model.SerializeToString(), encodes_lines_alone=False).save(tmp_path / "google")
    adapt(own_model(tmp_path / "start", tmp_path / "google"), TEXTS[method], tmp_path / "out", method)
    tokenizer = Tokenizer.load(tmp_path / "out")
    ids = tokenizer.encode("ba\nko")
    next_piece = tokenizer.pieces(ids)[ids.index(tokenizer.line_break) + 1]
    assert next_piece.startswith("▁") == (method == "replace")


def test_options_of_generation_in_an_older_config_stay(tmp_path):
    start = save_adaptable("bart", tmp_path / "start")
    (start / "generation_config.json").unlink()
    options = {"num_beams": 4, "no_repeat_ngram_size": 3, "forced_bos_token_id": 0}
    (start / "config.json").write_text(json.dumps(json.loads((start / "config.json").read_text()) | options))
    adapt(start, FAMILIAR, tmp_path / "out", "trim")
    before, after = (read_decoding(resolve_model(folder)) for folder in (start, tmp_path / "out"))
    assert after == before and (after.beams, after.blocked_ngram, after.forced_first) == (4, 3, 0)


def test_mbart_still_switches_its_language(adapted):
    tokenizer = transformers.AutoTokenizer.from_pretrained(adapted("mbart", "replace")[0], src_lang="fr_XX")
    assert tokenizer.convert_ids_to_tokens(tokenizer.encode("")) == ["</s>", "fr_XX"]
