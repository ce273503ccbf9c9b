"""Small random decoder-only models as transformers folders, with tokenizers and chat templates like real ones."""

import functools

import torch
import transformers
from prose import documents
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

SPECIAL = ["<end>", "<s>", "<turn>", "</turn>"]
TEMPLATES = {
    # As in Qwen, Llama 3 and Gemma, a turn does not end with the tokenizer's end token.
    "turns": "<s>{% for m in messages %}<turn>{{ m.role }}\n{{ m.content | trim }}</turn>\n{% endfor %}"
    "{% if add_generation_prompt %}<turn>assistant\n{% endif %}",
    # As in Llama 2 and Mistral, a space comes before the answer.
    "brackets": "<s>[INST] {{ messages[0].content }} [/INST]"
    "{% if messages[1] %} {{ messages[1].content }}<end>{% endif %}",
    "none": None,
}


@functools.cache
def _trained_pieces(pieces):
    bpe = Tokenizer(models.BPE())
    if pieces == "bytes":
        bpe.pre_tokenizer, bpe.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
    else:
        spaces = pre_tokenizers.Metaspace(prepend_scheme="first")
        bpe.pre_tokenizer = pre_tokenizers.Sequence([spaces, pre_tokenizers.Split("\n", "isolated")])
        bpe.decoder, alphabet = decoders.Metaspace(prepend_scheme="first"), [*map(chr, range(33, 127)), "\n"]
    trainer = trainers.BpeTrainer(
        vocab_size=400, special_tokens=SPECIAL, initial_alphabet=alphabet, show_progress=False
    )
    bpe.train_from_iterator([*documents(30), " ..." * 300], trainer)
    bpe.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return bpe.to_str()


def chat_model(folder, template="turns", pieces="bytes", positions=256, special=(), ordinary=()):
    """`template` is a key of `TEMPLATES`, or a template's text. `pieces` is "bytes", or "words" as in SentencePiece.

    The tokens in `special` and `ordinary` are added to the vocabulary.
    """
    bpe = Tokenizer.from_str(_trained_pieces(pieces))
    bpe.add_special_tokens(list(special))
    bpe.add_tokens(list(ordinary))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=bpe, eos_token="<end>", bos_token="<s>")
    tokenizer.chat_template = TEMPLATES.get(template, template)
    tokenizer.save_pretrained(folder)
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
    sizes |= {"num_key_value_heads": 2, "max_position_embeddings": positions, "initializer_range": 0.2}
    config = transformers.LlamaConfig(vocab_size=len(tokenizer), bos_token_id=1, eos_token_id=0, **sizes)
    model = transformers.LlamaForCausalLM(config)
    model.generation_config.update(do_sample=True, temperature=0.7, repetition_penalty=1.3)  # As Qwen has them.
    model.save_pretrained(folder)
    return folder


def conversation_ids(tokenizer, question, answer=None):
    """What transformers makes of a question, or of a question with its answer."""
    messages = [{"role": "user", "content": question}]
    if answer:
        messages.append({"role": "assistant", "content": answer})
    return tokenizer.apply_chat_template(messages, add_generation_prompt=not answer)["input_ids"]
