"""Tiny decoder-only models of many types with random weights, and what transformers itself computes with them."""

import numpy as np
import torch
import transformers

from gapsum.model.batches.pair import TokenizedPair

VOCABULARY, END = 60, 1
_IDS = {"vocab_size": VOCABULARY, "pad_token_id": 0, "eos_token_id": END, "bos_token_id": 2}
_PLAIN = _IDS | {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 4, "max_position_embeddings": 128}
_WIDE = _PLAIN | {"intermediate_size": 24}
_LLAMA = _WIDE | {"num_key_value_heads": 2, "head_dim": 8}
_SLIDING = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
_GEMMA3 = _LLAMA | _SLIDING | {"query_pre_attn_scalar": 5}
_VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
_QWEN3_5 = _LLAMA | {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2}
_QWEN3_5 |= {"linear_num_value_heads": 2, "linear_key_head_dim": 4, "linear_value_head_dim": 4}

# gapsum's own forward pass runs these types.
UNPADDED = {
    "llama": _LLAMA | {"tie_word_embeddings": True},
    "mistral": _LLAMA | {"sliding_window": 5},
    "qwen2": _LLAMA | _SLIDING | {"use_sliding_window": True},
    "qwen3": _LLAMA,
    "smollm3": _LLAMA | {"no_rope_layers": [1, 0]},
    "gemma": _LLAMA,
    "gemma3_text": _GEMMA3,
}
TYPES = UNPADDED | {
    "gemma2": _LLAMA | _SLIDING | {"attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0},
    "gemma3": {"text_config": _GEMMA3, "vision_config": _VISION | {"image_size": 8, "patch_size": 4}}
    | {"mm_tokens_per_image": 4},
    "qwen3_5_text": _QWEN3_5,
    "gpt2": _PLAIN,
    "gpt_neox": _WIDE,
    "phi": _WIDE,
    "opt": _PLAIN | {"ffn_dim": 24, "word_embed_proj_dim": 8},
    "cohere": _WIDE | {"logit_scale": 0.5},
    "granite": _WIDE | {"logits_scaling": 2.0},
    "mixtral": _LLAMA | {"num_local_experts": 4},
    "mamba": _IDS | {"hidden_size": 16, "num_hidden_layers": 2, "state_size": 4},
    "rwkv": _IDS | {"hidden_size": 16, "num_hidden_layers": 2},
}


def save_causal_model(model_type, folder, **changes):
    """Save a model whose weights are large enough for every part of it to matter, and return it in eval mode."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **TYPES[model_type] | changes)
    model = transformers.AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.2)
    model.save_pretrained(folder)
    return model.eval()


def prompted_pairs(lengths=((9, 4), (5, 1), (14, 6), (7, 3)), opening=4, seed=0):
    """Return examples with prompts and targets of these lengths. The prompts begin with the same tokens."""
    rng = np.random.default_rng(seed)
    shared = rng.integers(3, VOCABULARY, opening)
    return [
        TokenizedPair(
            np.append(shared, rng.integers(3, VOCABULARY, source - opening)),
            np.append(rng.integers(3, VOCABULARY, target - 1), END),
        )
        for source, target in lengths
    ]


def reference_losses(model, pairs, smoothing=0.0):
    """Return the loss of each target token, from the model's own logits for each example alone."""
    losses = []
    for pair in pairs:
        tokens = torch.tensor([*pair.source, *pair.target])
        logits = model(input_ids=tokens[None], use_cache=False).logits[0, len(pair.source) - 1 : -1]
        labels = tokens[len(pair.source) :]
        losses.append(torch.nn.functional.cross_entropy(logits, labels, reduction="none", label_smoothing=smoothing))
    return torch.cat(losses)


def reference_outputs(model, prompts, end=END, penalty=1.0, **options):
    """Return what `generate` writes after each prompt alone, without the end token. `penalty` spares the prompt."""
    outputs = []
    for prompt in prompts:
        tokens = torch.tensor(prompt)[None]
        if penalty != 1:
            options["logits_processor"] = [transformers.RepetitionPenaltyLogitsProcessor(penalty, len(prompt))]
        written = model.generate(
            tokens, attention_mask=torch.ones_like(tokens), do_sample=False, eos_token_id=end, **options
        )[0, len(prompt) :].tolist()
        outputs.append(written[: written.index(end)] if end in written else written)
    return outputs
