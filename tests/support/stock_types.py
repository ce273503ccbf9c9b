"""A tiny random model of each type in transformers that gapsum runs as it is, and a tokenizer like Gemma's."""

import json

import torch
import transformers
from prose import documents
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

ROWS = 60
_IDS = {"vocab_size": ROWS, "pad_token_id": 0, "eos_token_id": 1, "bos_token_id": 2}
_BART = _IDS | {"decoder_start_token_id": 2, "forced_eos_token_id": None, "d_model": 16}
_BART |= {"encoder_layers": 1, "decoder_layers": 2, "encoder_ffn_dim": 24, "decoder_ffn_dim": 24}
_BART |= {"encoder_attention_heads": 2, "decoder_attention_heads": 2}
_POSITIONS = {"max_position_embeddings": 128}
_T5 = _IDS | {"decoder_start_token_id": 0, "d_model": 16, "d_kv": 8, "d_ff": 24, "num_heads": 2}
_T5 |= {"num_layers": 2, "num_decoder_layers": 2}
_BERT = _IDS | _POSITIONS | {"hidden_size": 16, "intermediate_size": 24}
_BERT |= {"num_hidden_layers": 2, "num_attention_heads": 2}
# The window is shorter than the tests' texts, and two heads share their keys.
_GEMMA = _BERT | {"num_key_value_heads": 1, "head_dim": 8, "query_pre_attn_scalar": 8, "sliding_window": 4}
_GEMMA |= {"layer_types": ["sliding_attention", "full_attention"]}
_VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
_VISION |= {"image_size": 8, "patch_size": 4}
_IMAGE_TOKENS = {"boi_token_index": ROWS - 3, "eoi_token_index": ROWS - 2, "image_token_index": ROWS - 1}
_SEAMLESS = {name: value for name, value in _BART.items() if name != "d_model"} | _POSITIONS | {"hidden_size": 16}

CONFIGS = {
    **dict.fromkeys(("bart", "mbart", "marian", "m2m_100", "mvp", "plbart"), _BART | _POSITIONS),
    **dict.fromkeys(("blenderbot", "blenderbot-small"), _BART | _POSITIONS),
    **dict.fromkeys(("t5", "mt5", "umt5"), _T5),
    **dict.fromkeys(("seamless_m4t", "seamless_m4t_v2"), _SEAMLESS),
    "bigbird_pegasus": _BART | _POSITIONS | {"block_size": 4, "num_random_blocks": 1},
    "pegasus_x": _BART | _POSITIONS | {"block_size": 8, "num_global_tokens": 2},
    "led": _BART
    | {"attention_window": 8, "max_encoder_position_embeddings": 128, "max_decoder_position_embeddings": 64},
    "longt5": _T5 | {"encoder_attention_type": "transient-global", "local_radius": 3, "global_block_size": 4},
    "switch_transformers": _T5 | {"num_experts": 2, "num_sparse_encoder_layers": 1, "num_sparse_decoder_layers": 1},
    "prophetnet": _IDS
    | _POSITIONS
    | {"decoder_start_token_id": 2, "hidden_size": 16, "encoder_ffn_dim": 24, "decoder_ffn_dim": 24}
    | {"num_encoder_layers": 2, "num_decoder_layers": 2}
    | {"num_encoder_attention_heads": 2, "num_decoder_attention_heads": 2},
    "encoder-decoder": {
        "encoder": _BERT | {"model_type": "bert"},
        "decoder": _BERT | {"model_type": "bert", "is_decoder": True, "add_cross_attention": True},
        "decoder_start_token_id": 2,
        "pad_token_id": 0,
        "eos_token_id": 1,
    },
    "t5gemma": {"encoder": _GEMMA, "decoder": _GEMMA, "vocab_size": ROWS},
    "t5gemma2": {
        "encoder": {"text_config": _GEMMA, "vision_config": _VISION, "mm_tokens_per_image": 4, **_IMAGE_TOKENS},
        "decoder": _GEMMA,
        "image_token_index": ROWS - 1,
    },
}


def random_model(model_type, **changes):
    """Its weights are large enough for its output to depend on the source."""
    torch.manual_seed(0)
    values = json.loads(json.dumps(CONFIGS[model_type] | changes))  # Configs take nested dictionaries apart.
    model = transformers.AutoModelForSeq2SeqLM.from_config(transformers.AutoConfig.for_model(model_type, **values))
    with torch.no_grad():
        for name, weights in model.named_parameters():
            if weights.dim() == 2 and "embed_positions" not in name:
                weights.normal_(std=0.1 if len(weights) == ROWS else 0.4)
    return model.eval()


def gemma_tokenizer(adds_start=True):
    """It adds no end token, and marks no start of a word at the beginning of a text."""
    pieces = Tokenizer(models.BPE())
    pieces.pre_tokenizer = pre_tokenizers.Metaspace()
    special = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>"]
    trainer = trainers.BpeTrainer(vocab_size=ROWS - 3, special_tokens=special, show_progress=False)
    pieces.train_from_iterator([text.replace("\n", " ") for text in documents(40)], trainer)
    learnt = json.loads(pieces.to_str())["model"]
    merges = list(map(tuple, learnt["merges"]))
    return transformers.GemmaTokenizer(vocab=learnt["vocab"], merges=merges, add_bos_token=adds_start)
