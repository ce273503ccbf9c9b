"""Small random BERT-like encoders as transformers folders, with a vocabulary of the generated prose."""

import torch
import transformers
from prose import _SYLLABLES
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

PIECES = ["[CLS]", "[PAD]", "[SEP]", "[UNK]", *".?![]", *_SYLLABLES, *(f"##{syllable}" for syllable in _SYLLABLES)]
CLS, PAD, SEP = 0, 1, 2
_SIZES = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 20}
_KINDS = {
    "bert": _SIZES,
    "roberta": _SIZES | {"type_vocab_size": 1},
    "distilbert": {"dim": 16, "n_layers": 1, "n_heads": 2, "hidden_dim": 20},
    "roformer": _SIZES,
    "albert": _SIZES | {"embedding_size": 8},
}


def save_encoder(folder, kind="bert", positions=40, **sizes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        kind, vocab_size=len(PIECES), pad_token_id=PAD, max_position_embeddings=positions, **_KINDS[kind] | sizes
    )
    transformers.AutoModelForMaskedLM.from_config(config).save_pretrained(folder)
    pieces = Tokenizer(models.WordPiece({piece: id for id, piece in enumerate(PIECES)}, unk_token="[UNK]"))
    pieces.normalizer, pieces.pre_tokenizer = normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer()
    pieces.decoder, pieces.post_processor = decoders.WordPiece(), processors.BertProcessing(("[SEP]", 2), ("[CLS]", 0))
    special = {f"{name.lower()}_token": f"[{name}]" for name in ("CLS", "PAD", "SEP", "UNK")}
    transformers.PreTrainedTokenizerFast(tokenizer_object=pieces, **special).save_pretrained(folder)
    return folder
