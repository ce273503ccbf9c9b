"""Rewrites the tokenizer_config.json that transformers 5 saves, so that transformers 4.57 reads it alike."""

from collections.abc import Mapping
from typing import Any

from tokenizer.special_tokens import special_tokens

# In transformers 4 these classes ignore the special tokens that tokenizer.json adds, and follow two flags instead.
_FOLLOW_FLAGS = ("GemmaTokenizer", "LlamaTokenizer")


def portable_tokenizer_config(saved: Mapping[str, Any], tokenizer: Any) -> dict[str, Any]:
    """Return the config that `tokenizer` has saved, in keys that both major versions understand."""
    config = dict(saved)
    # In transformers 4, `extra_special_tokens` is a dictionary, and a list crashes it.
    extra = [*config.pop("extra_special_tokens", ()), *config.get("model_specific_special_tokens", {}).values()]
    if extra:
        config["additional_special_tokens"] = extra
    if config["tokenizer_class"] == "TokenizersBackend":
        config["tokenizer_class"] = "PreTrainedTokenizerFast"
    if config["tokenizer_class"] in _FOLLOW_FLAGS:
        source, _ = special_tokens(tokenizer)
        config |= {"add_bos_token": bool(source.before), "add_eos_token": bool(source.after)}
    if config["tokenizer_class"] == "T5Tokenizer":
        # With this key, transformers 4 converts spiece.model anew, which transformers 5 does not save.
        config.pop("add_prefix_space", None)
    # The defaults differ: transformers 4 would add `token_type_ids`, which `generate` refuses.
    config["model_input_names"] = list(tokenizer.model_input_names)
    config["clean_up_tokenization_spaces"] = tokenizer.clean_up_tokenization_spaces
    return config
