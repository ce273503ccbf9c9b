"""Documents as `[CLS] sentence [SEP] [CLS] sentence [SEP] ...`, in any BERT-like vocabulary."""

import functools
import json
from collections.abc import Iterable, Iterator, Sequence

from finetune.models.codec import EncodedText, TransformersCodec
from finetune.models.spelling import plain_text
from gapsum.runtime.errors import GapsumError
from gapsum.text.sentences import split_sentences

# No tokenizer is handed more of one sentence than this many characters for each token that there is room for.
_CHARACTERS_A_TOKEN = 32


class SentenceCodec(TransformersCodec):
    """A target is `sentence [CLS] sentence [SEP]`: the decoder starts from [CLS] and ends with [SEP]."""

    def __init__(self, folder: str, language: str = "en", name: str | None = None) -> None:
        super().__init__(folder)
        tokenizer, self._language = self._tokenizer, language
        if None in (tokenizer.cls_token_id, tokenizer.sep_token_id) or not tokenizer.is_fast:
            raise GapsumError(
                f"The tokenizer of {name or folder} has no [CLS] and [SEP] tokens, or no tokenizer.json. "
                "BERTSUM needs the vocabulary of an encoder like BERT."
            )
        self.cls: int = tokenizer.cls_token_id
        self.sep: int = tokenizer.sep_token_id
        self.pad: int = tokenizer.pad_token_id or 0
        self._marks = {self.cls, self.sep, self.pad}
        self._backend = tokenizer.backend_tokenizer
        self._backend.no_truncation()
        self._backend.no_padding()
        self._backend.encode_special_tokens = True  # A literal [SEP] stays text.

    def sentences(self, text: str) -> list[str]:
        return split_sentences(text, self._language)

    def windows(self, sentences: Iterable[str], limit: int) -> Iterator[EncodedText]:
        """All sentences, as many in each window as fit. One that is longer than a window is cut."""
        window: list[int] = []
        cut = False
        for sentence in sentences:
            alone = self.beginning([sentence], limit)
            if len(window) + len(alone.ids) > limit:
                yield EncodedText(window, cut)
                window, cut = [], False
            window, cut = window + alone.ids, cut or alone.cut
        if window:
            yield EncodedText(window, cut)

    def beginning(self, sentences: Iterable[str], limit: int) -> EncodedText:
        """The first `limit` tokens. A document without sentences is one empty sentence."""
        ids: list[int] = []
        for sentence in sentences:
            if limit - len(ids) < 3:
                return EncodedText(ids, True)
            ids += [self.cls, *self._ids_of(sentence, limit), self.sep]
            if len(ids) > limit:
                return EncodedText([*ids[: limit - 1], self.sep], True)
        return EncodedText(ids or [self.cls, self.sep], False)

    def source(self, text: str, limit: int, prefix: str = "") -> EncodedText:
        return self.beginning(self.sentences(prefix + text), limit)

    def target(self, text: str, limit: int) -> EncodedText:
        ids = [id for sentence in self.sentences(text) for id in (self.cls, *self._ids_of(sentence, limit))][1:]
        return EncodedText([*ids[: limit - 1], self.sep], len(ids) >= limit)

    def _ids_of(self, sentence: str, limit: int) -> list[int]:
        text = sentence[: _CHARACTERS_A_TOKEN * limit].encode(errors="replace").decode()
        return [id for id in self._backend.encode(text, add_special_tokens=False).ids if id not in self._marks]

    def summary(self, ids: Sequence[int], document: str) -> str:
        sentences: list[list[int]] = [[]]
        for id in ids:
            if id == self.cls:
                sentences.append([])
            elif id < self.size:
                sentences[-1].append(id)
        text = self._restored("\n".join(map(self.decode, sentences)), document)
        fold = self._backend.normalizer.normalize_str if self._backend.normalizer else str
        return plain_text(text, document, fold) if self._is_word_piece else text

    @functools.cached_property
    def _is_word_piece(self) -> bool:
        """Other kinds keep spaces and case by themselves."""
        return bool(json.loads(self._backend.to_str())["model"]["type"] == "WordPiece")
