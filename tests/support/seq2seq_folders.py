"""Small random encoder-decoders as transformers folders, and what `generate` writes with them."""

import string

import torch
import transformers
from padded import random_pegasus
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

PAD, END, BEGIN = 0, 1, 2
_IDS = {"pad_token_id": PAD, "eos_token_id": END, "decoder_start_token_id": PAD}
_BART = {"d_model": 24, "encoder_layers": 1, "decoder_layers": 2, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32}
_BART |= {"encoder_attention_heads": 2, "decoder_attention_heads": 3, "max_position_embeddings": 64}
_BART |= {"bos_token_id": BEGIN, "forced_eos_token_id": None}
_T5 = {"d_model": 24, "d_kv": 8, "d_ff": 32, "num_layers": 2, "num_heads": 2}


def random_seq2seq(kind, rows=60, eagerness=0.0, seed=0, **sizes):
    """`eagerness` favours the end token, so that outputs end at many lengths."""
    if kind == "pegasus":
        model = random_pegasus(rows, seed, forced_eos_token_id=None, **sizes)
    else:
        torch.manual_seed(seed)
        config = transformers.AutoConfig.for_model(
            kind, vocab_size=rows, **_IDS, **(_T5 if "t5" in kind else _BART) | sizes
        )
        model = transformers.AutoModelForSeq2SeqLM.from_config(config).eval()
    with torch.no_grad():
        for name, tensor in model.named_parameters():
            if tensor.dim() == 2 and "embed_positions" not in name:
                # Strong attention to the source makes outputs differ; small embeddings keep them from repeating.
                strong = "encoder_attn" in name or "EncDec" in name
                tensor.normal_(std=0.6 if strong else 0.3)
        if hasattr(model, "final_logits_bias"):
            model.final_logits_bias[0, END] += eagerness
        else:
            model.lm_head.weight[END] *= 1 + eagerness
    return model


def save_with_letters(model, folder, **generation):
    """With a tokenizer of single letters, for a model of 60 rows."""
    names = ["<pad>", "</s>", "<s>", "<unk>", "▁", ".", "?", "!", *string.ascii_letters]
    letters = Tokenizer(models.BPE({name: number for number, name in enumerate(names)}, [], unk_token="<unk>"))
    letters.pre_tokenizer, letters.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    letters.post_processor = processors.TemplateProcessing(
        "<s> $A </s>", special_tokens=[("<s>", BEGIN), ("</s>", END)]
    )
    special = {"pad_token": "<pad>", "eos_token": "</s>", "bos_token": "<s>", "unk_token": "<unk>"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=letters, **special).save_pretrained(folder)
    model.generation_config.update(**generation)
    model.save_pretrained(folder)
    return folder


def generated(model, sources, **settings):
    """Without start and end tokens."""
    ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(source) for source in sources], batch_first=True)
    mask = torch.arange(ids.shape[1]) < torch.tensor([len(source) for source in sources])[:, None]
    rows = model.generate(input_ids=ids, attention_mask=mask.long(), **settings)[:, 1:].tolist()
    ends = torch.tensor(settings.get("eos_token_id", END)).view(-1).tolist()
    return [row[: next((at for at, token in enumerate(row) if token in ends), len(row))] for row in rows]
