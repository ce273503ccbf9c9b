"""Folders of small random models that can summarize."""

import json

import torch
from prose import documents
from safetensors.torch import save_file
from seq2seq_folders import random_seq2seq

from gapsum.io.tensor_file import stored_tensors
from gapsum.model.family import FAMILIES, architecture_of_size
from tokenizer import Tokenizer

TEXTS = [text.replace("\n", " ")[: 15 + 9 * (number * 5 % 9)].strip() for number, text in enumerate(documents(9))]


def own_model(folder, tokenizer_folder, kind="pegasus"):
    """With the files that `pretrain` exports."""
    tokenizer, start = Tokenizer.load(tokenizer_folder), 0
    if kind == "pegasus":
        random_seq2seq("pegasus", tokenizer.size, decoder_attention_heads=2).save_pretrained(folder)
    else:
        torch.manual_seed(0)
        spec, start = FAMILIES[kind].spec(architecture_of_size("modern-tiny", tokenizer.size, (2, 24, 40, 3), 3)), 4
        weights = {name: 0.3 * torch.randn_like(it) for name, it in spec.network().state_dict().items()}
        save_file(weights, stored := f"{folder}.weights")
        spec.save(str(folder), stored_tensors(stored))
    tokenizer.save(folder, max_length=512)
    generation = {"decoder_start_token_id": start, "pad_token_id": 0, "eos_token_id": 1, "max_length": 12}
    (folder / "generation_config.json").write_text(json.dumps(generation))
    return folder


def rows_in(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def bare(text):
    """Without the white space, which sentence splitting changes, and the sign for an unknown piece."""
    return "".join(text.replace("⁇", "").split())


def snippet_of(folder):
    """The function in a model's card."""
    program, names = (folder / "README.md").read_text().split("```python\n")[1].split("```")[0], {}
    exec(program.replace('folder = "."', f"folder = {str(folder)!r}"), names)
    return names["summarize"]
