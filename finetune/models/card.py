"""What a model's folder tells others about its decoding: in its config, and by a program in its card."""

from collections.abc import Mapping
from typing import Any

from finetune.models.settings import Decoding
from gapsum.io.model_card import card_text, sections_in, shown_name
from gapsum.io.model_source import lasting_name

USE = "Use"
_SEARCH_KEYS = ("max_length", "min_length", "num_beams", "length_penalty", "early_stopping", "no_repeat_ngram_size")
_DIFFERENCES = (
    "gapsum also puts one sentence on each line, and restores letters that the vocabulary lacks. "
    "Of a long document it reads chosen sentences, where this reads the beginning."
)
_EXPORT_ON_A_GPU = """\
With `device="cuda"`, CTranslate2 needs cuBLAS of CUDA 12. Run `pip install nvidia-cublas-cu12`, and begin with:

```python
import ctypes
import nvidia.cublas

ctypes.CDLL(f"{nvidia.cublas.__path__[0]}/lib/libcublas.so.12")
```"""
_PAPERS_PENALTY = """

class PegasusPenalty(float):
    '''`generate` divides by length ** penalty. This makes that ((5 + length) / 6) ** alpha.'''

    def __rpow__(self, length):
        return ((5 + length) / 6) ** float(self)

""".replace("'''", '"""')


def with_decoding(config: Mapping[str, Any], decoding: Decoding) -> dict[str, Any]:
    """A `config.json` whose prefix and lengths are these, and not those of the model that it began as."""
    search = {key: value for key, value in decoding.generation_config().items() if key in _SEARCH_KEYS}
    kept = {key: value for key, value in config.items() if key not in (*_SEARCH_KEYS, "prefix")}
    return kept | {"task_specific_params": {"summarization": search | {"prefix": decoding.prefix}}}


def transformers_use(decoding: Decoding) -> str:
    is_papers = decoding.length_penalty == "paper" and decoding.beams > 1
    penalty = f", length_penalty=PegasusPenalty({decoding.alpha})" * is_papers
    chunks = f"gapsum reads up to {decoding.input_tokens:,} tokens in chunks, where this cuts at one chunk. "
    return f"""`gapsum summarize FOLDER FILE`, or in plain transformers, from this folder:

```python
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer, GenerationConfig

folder = "."
tokenizer = AutoTokenizer.from_pretrained(folder)
model = AutoModelForSeq2SeqLM.from_pretrained(folder)
model.generation_config = GenerationConfig.from_pretrained(folder)  # An adapter would get its base model's.
{_PAPERS_PENALTY if is_papers else chr(10)}
def summarize(document):
    text = {decoding.prefix!r} + document
    inputs = tokenizer(text, truncation=True, max_length={decoding.encoder_positions}, return_tensors="pt")
    output = model.generate(**inputs{penalty})
    return tokenizer.decode(output[0], skip_special_tokens=True)
```

The other settings are in `generation_config.json`. {chunks * bool(decoding.chunk_tokens)}{_DIFFERENCES}"""


def export_card(source: str, folder: str, quantize: str | None, decoding: Decoding, search: Mapping[str, Any]) -> str:
    """`folder` is that of `source`, and `search` the keywords of CTranslate2's search."""
    own = {key: it for key, it in search.items() if key not in ("num_hypotheses", "return_scores", "return_end_token")}
    keywords, forced = "".join(f"    {key}={value!r},\n" for key, value in own.items()), decoding.forced_first
    prefix = "" if forced is None else f", target_prefix=[tokenizer.convert_ids_to_tokens([{forced}])]"
    spares = decoding.min_spares_short and decoding.min_tokens
    sparing = f" It drops the minimum length for a document under {2 * spares} tokens." if spares else ""
    ranking = " It ranks the finished beams by PEGASUS's length penalty." * ("num_hypotheses" in search)
    use = f"""`gapsum summarize FOLDER FILE` or `gapsum serve FOLDER`, or in plain CTranslate2, from this folder:

```python
import ctranslate2
from transformers import AutoTokenizer

folder = "."
tokenizer = AutoTokenizer.from_pretrained(folder)
translator = ctranslate2.Translator(folder, device="cpu")
search = dict(
{keywords})


def summarize(document):
    ids = tokenizer({decoding.prefix!r} + document, truncation=True, max_length={decoding.input_tokens})["input_ids"]
    (result,) = translator.translate_batch([tokenizer.convert_ids_to_tokens(ids)]{prefix}, **search)
    return tokenizer.decode(tokenizer.convert_tokens_to_ids(result.hypotheses[0]), skip_special_tokens=True)
```

{_DIFFERENCES}{ranking}{sparing}

{_EXPORT_ON_A_GPU}"""
    earlier = {f"{title} of that model": text for title, text in sections_in(folder).items() if title != USE}
    origin = f"Converted for CTranslate2 in {quantize or 'fp32'} from {shown_name(name := lasting_name(source))}."
    return card_text({"Origin": origin, **earlier, USE: use}, "ctranslate2", name)
