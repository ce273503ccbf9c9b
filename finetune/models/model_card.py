"""Writes the part of a model's card that shows how to use it: a program that decodes as gapsum does."""

from collections.abc import Mapping
from typing import Any

from gapsum.io.models.model_card import name_for_card, read_card_sections, render_card
from gapsum.model.resolve import Model
from gapsum.model.search.decoding import DOCUMENT_PLACEHOLDER, Decoding
from tokenizer.model_tokenizer import ModelTokenizer, TransformersTokenizer
from tokenizer.prompts.prompted_tokenizer import PromptedTokenizer

# The title of the section with that program.
USAGE_TITLE = "Use"
# The keywords of CTranslate2's search that only serve gapsum's own ranking of the finished beams.
_RANKING_KEYWORDS = ("num_hypotheses", "return_scores", "return_end_token")
_DIFFERENCES = (
    "gapsum also puts one sentence on each line, and restores letters that the vocabulary lacks. "
    "Of a long document it reads chosen sentences, where this reads the beginning."
)
_INPUTS_FROM_IDS = 'inputs = tokenizer.pad({"input_ids": [ids]}, padding=False, return_tensors="pt")'
_EXPORT_ON_A_GPU = """\
With `device="cuda"`, CTranslate2 needs cuBLAS of CUDA 12. Run `pip install nvidia-cublas-cu12`, and begin with:

```python
import ctypes
import nvidia.cublas

ctypes.CDLL(f"{nvidia.cublas.__path__[0]}/lib/libcublas.so.12")
```"""
_PEGASUS_PENALTY_CODE = """

class PegasusPenalty(float):
    '''`generate` divides by length ** penalty. This makes that ((5 + length) / 6) ** alpha.'''

    def __rpow__(self, length):
        return ((5 + length) / 6) ** float(self)

""".replace("'''", '"""')


def transformers_usage_section(decoding: Decoding, tokenizer: ModelTokenizer) -> str:
    """Return the section that shows how to summarize in plain transformers."""
    penalty_class = "\n"
    penalty_argument = ""
    if decoding.length_penalty == "paper" and decoding.beams > 1:
        penalty_class = _PEGASUS_PENALTY_CODE
        penalty_argument = f", length_penalty=PegasusPenalty({decoding.alpha})"

    auto_class, written_ids, note = "AutoModelForSeq2SeqLM", "output[0]", ""
    if isinstance(tokenizer, PromptedTokenizer):
        auto_class, written_ids = "AutoModelForCausalLM", "output[0, len(ids) :]"
        tokenize = f"{_prompt_ids_code(decoding, tokenizer)}\n    {_INPUTS_FROM_IDS}"
        if decoding.blocked_ngram or decoding.repetition_penalty != 1:
            note = "The rules against repetition are not there, since `generate` would apply them to the prompt too. "
    elif decoding.gap_marks:
        tokenize = f"{_marked_ids_code(decoding, tokenizer)}\n    {_INPUTS_FROM_IDS}"
    else:
        tokenize = f"""text = {decoding.prefix!r} + document
    inputs = tokenizer(text, truncation=True, max_length={decoding.encoder_positions}, return_tensors="pt")"""
    if decoding.chunk_tokens:
        note = f"gapsum reads up to {decoding.input_tokens:,} tokens in chunks, where this cuts at one chunk. "
    return f"""`gapsum summarize FOLDER FILE`, or in plain transformers, from this folder:

```python
from transformers import {auto_class}, AutoTokenizer, GenerationConfig

folder = "."
tokenizer = AutoTokenizer.from_pretrained(folder)
model = {auto_class}.from_pretrained(folder)
model.generation_config = GenerationConfig.from_pretrained(folder)  # An adapter would get its base model's.
{penalty_class}
def summarize(document):
    {tokenize}
    output = model.generate(**inputs{penalty_argument})
    {_decode_code(written_ids, tokenizer)}
```

The other settings are in `generation_config.json`. {note}{_DIFFERENCES}"""


def _prompt_ids_code(decoding: Decoding, tokenizer: PromptedTokenizer) -> str:
    """Return the lines of `summarize` that make the `ids` of a decoder-only model's prompt, as it was trained."""
    template = tokenizer.render(DOCUMENT_PLACEHOLDER, decoding)
    free_tokens = decoding.input_tokens - len(tokenizer.encode_document("", decoding).ids)
    room = free_tokens // template.count(DOCUMENT_PLACEHOLDER)
    start_ids = f"{tokenizer.start_ids} + " if tokenizer.start_ids else ""
    return f"""template = {template!r}
    beginning = tokenizer(document, add_special_tokens=False)["input_ids"][:{room}]
    text = template.replace({DOCUMENT_PLACEHOLDER!r}, tokenizer.decode(beginning, clean_up_tokenization_spaces=False))
    ids = {start_ids}tokenizer(text, add_special_tokens=False)["input_ids"]"""


def _decode_code(ids: str, tokenizer: ModelTokenizer) -> str:
    """Return the last lines of `summarize`, which turn the expression `ids` into text."""
    if not isinstance(tokenizer, TransformersTokenizer) or not tokenizer.tag_ids:
        return f"return tokenizer.decode({ids}, skip_special_tokens=True)"
    return f"""skipped = set(tokenizer.all_special_ids) - set({tokenizer.tag_ids})  # These added tokens are text.
    return tokenizer.decode([id for id in map(int, {ids}) if id not in skipped])"""


def _marked_ids_code(decoding: Decoding, tokenizer: ModelTokenizer) -> str:
    """Return the lines of `summarize` that make the `ids` of a document with gap marks before it."""
    around = tokenizer.tokens_around_marked_document(decoding)
    room = decoding.encoder_positions - len(around)
    text = "document.strip()"
    if isinstance(tokenizer, TransformersTokenizer):  # Pretraining gives each word one space before it.
        text = '" " + " ".join(document.split())' if tokenizer.leading_space else '" ".join(document.split())'
    marks = "a gap mark" if decoding.gap_marks == 1 else f"{decoding.gap_marks} gap marks"
    return f"""text = {text}
    ids = tokenizer(text, add_special_tokens=False, split_special_tokens=True)["input_ids"]
    ids = {around.before} + ids[:{room}] + {around.after}  # The first list ends with {marks}."""


def export_card(
    model: Model, quantize: str | None, decoding: Decoding, tokenizer: ModelTokenizer, search: Mapping[str, Any]
) -> str:
    """Return the whole card of an export of `model`. `search` has the keywords of CTranslate2's search."""
    keywords = "".join(f"    {key}={value!r},\n" for key, value in search.items() if key not in _RANKING_KEYWORDS)
    prefix = ""
    if decoding.forced_first is not None:
        prefix = f", target_prefix=[tokenizer.convert_ids_to_tokens([{decoding.forced_first}])]"
    if decoding.gap_marks:
        tokenize = _marked_ids_code(decoding, tokenizer)
    else:
        text = f"{decoding.prefix!r} + document"
        tokenize = f'ids = tokenizer({text}, truncation=True, max_length={decoding.input_tokens})["input_ids"]'
    differences = _DIFFERENCES
    if "num_hypotheses" in search:
        differences += " It ranks the finished beams by PEGASUS's length penalty."
    if decoding.min_spares_short and decoding.min_tokens:
        differences += f" It drops the minimum length for a document under {2 * decoding.min_tokens} tokens."
    usage = f"""`gapsum summarize FOLDER FILE` or `gapsum serve FOLDER`, or in plain CTranslate2, from this folder:

```python
import ctranslate2
from transformers import AutoTokenizer

folder = "."
tokenizer = AutoTokenizer.from_pretrained(folder)
translator = ctranslate2.Translator(folder, device="cpu")
search = dict(
{keywords})


def summarize(document):
    {tokenize}
    (result,) = translator.translate_batch([tokenizer.convert_ids_to_tokens(ids)]{prefix}, **search)
    {_decode_code("tokenizer.convert_tokens_to_ids(result.hypotheses[0])", tokenizer)}
```

{differences}

{_EXPORT_ON_A_GPU}"""
    sections = read_card_sections(model.folder)
    inherited = {f"{title} of that model": text for title, text in sections.items() if title != USAGE_TITLE}
    origin = f"Converted for CTranslate2 in {quantize or 'fp32'} from {name_for_card(model.canonical_name)}."
    languages = [decoding.language] if "language" in decoding.origins else []  # A stock model's is not known.
    own_sections = {"Origin": origin, **inherited, USAGE_TITLE: usage}
    return render_card(own_sections, "ctranslate2", model.canonical_name, languages)
