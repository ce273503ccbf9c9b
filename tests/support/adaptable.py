"""A tiny random model of each kind that `tokenizer adapt` takes, with a tokenizer of that model's own class."""

import functools
import json
import string

import torch
import transformers
from prose import documents
from stock_types import CONFIGS, random_model
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

# The model type, and what its config changes.
KINDS = {
    "t5": ("t5", {}),
    "mt5-untied": ("mt5", {}),
    "bart": ("bart", {}),
    "bart-untied": ("bart", {"tie_word_embeddings": False}),
    "mbart": ("mbart", {}),
    "t5gemma": ("t5gemma", {}),
    "t5gemma-untied": ("t5gemma", {"tie_word_embeddings": False}),
}
_BYTES = [f"<0x{byte:02X}>" for byte in range(256)]


def _learn(model, pre_tokenizer, trainer):
    tokenizer = Tokenizer(model)
    tokenizer.pre_tokenizer = pre_tokenizer
    tokenizer.train_from_iterator([text.replace("\n", " ") for text in documents(60)], trainer)
    return json.loads(tokenizer.to_str())["model"]


@functools.cache
def _unigram_pieces():
    alphabet = list(string.ascii_letters + ":ßж")
    trainer = trainers.UnigramTrainer(vocab_size=400, initial_alphabet=alphabet, show_progress=False)
    learnt = _learn(models.Unigram(), pre_tokenizers.Metaspace(), trainer)["vocab"]
    return [*sorted((piece, round(score, 2)) for piece, score in learnt), ("▁summarize", -12.0), ("▁unused", -12.0)]


def _tokenizer(model_type):
    def controls(*names):
        return [(name, 0.0) for name in names]

    if model_type == "t5":
        sentinels = controls("<extra_id_2>", "<extra_id_1>", "<extra_id_0>")
        pieces = controls("<pad>", "</s>", "<unk>") + _unigram_pieces() + sentinels
        return transformers.T5Tokenizer(vocab=pieces, extra_ids=3)
    if model_type == "mt5":  # Its sentinels are ordinary pieces.
        pieces = controls("<pad>", "</s>", "<unk>") + _unigram_pieces() + controls("▁<extra_id_1>", "▁<extra_id_0>")
        return transformers.T5Tokenizer(vocab=pieces, extra_ids=0)
    if model_type == "mbart":
        pieces = controls("<s>", "<pad>", "</s>", "<unk>") + _unigram_pieces()
        return transformers.MBartTokenizer(vocab=pieces, src_lang="de_DE", tgt_lang="de_DE")
    if model_type == "bart":
        special, alphabet = ["<s>", "<pad>", "</s>", "<unk>"], pre_tokenizers.ByteLevel.alphabet()
        trainer = trainers.BpeTrainer(
            vocab_size=600, special_tokens=special, initial_alphabet=alphabet, show_progress=False
        )
        learnt = _learn(models.BPE(), pre_tokenizers.ByteLevel(), trainer)
        vocab = learnt["vocab"] | {"<mask>": len(learnt["vocab"])}
        return transformers.BartTokenizer(vocab=vocab, merges=list(map(tuple, learnt["merges"])))
    special = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", *_BYTES]
    trainer = trainers.BpeTrainer(vocab_size=600, special_tokens=special, show_progress=False)
    learnt = _learn(models.BPE(), pre_tokenizers.Metaspace(), trainer)
    merges = list(map(tuple, learnt["merges"]))
    return transformers.GemmaTokenizer(vocab=learnt["vocab"], merges=merges, add_bos_token=True)


def save_adaptable(kind, folder, dtype=torch.float32, **sizes):
    model_type, changes = KINDS[kind]
    tokenizer = _tokenizer(model_type)
    rows = len(tokenizer) + 5  # As in T5, some rows have no token.
    changes = changes | sizes | {"vocab_size": rows}
    if model_type == "t5gemma":
        side = CONFIGS["t5gemma"]["encoder"] | changes
        changes |= {"encoder": side, "decoder": side}
    elif "bart" in model_type:
        start = tokenizer.convert_tokens_to_ids("de_DE" if model_type == "mbart" else "</s>")
        changes |= {"bos_token_id": 0, "pad_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": start}
    else:
        changes |= {"bos_token_id": None, "task_specific_params": {"summarization": {"prefix": "summarize: "}}}
    model = random_model(model_type, **changes)
    with torch.no_grad():
        if model_type == "mt5":
            model.lm_head.weight = torch.nn.Parameter(torch.randn_like(model.shared.weight))
        if "bart" in model_type:
            model.final_logits_bias.normal_()
    model.to(dtype).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
