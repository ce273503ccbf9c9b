"""Implements `--probe`, which scores at each validation how well the model summarizes some labelled rows."""

import bisect
import math
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gapsum.labelled.catalog import find_known_dataset
from gapsum.labelled.rows import LabelledExample
from gapsum.model.batches.budget import UNLIMITED, MicroBatchBudget
from gapsum.model.batches.pair import TokenizedPair
from gapsum.model.search.decoding import Decoding
from gapsum.model.searcher import TorchSearcher
from gapsum.model.spec import ModelSpec, Network
from gapsum.runtime.pulse import PULSE
from gapsum.text.lead import lead, median_sentences
from gapsum.text.rouge import rouge_f1
from gapsum.training.distributed.world import World
from pretrain.training.settings import PretrainSettings
from tokenizer.model_tokenizer import ModelTokenizer
from tokenizer.special_tokens import PretrainingTokens

# However many GPUs share the rows, each token of the longest output is one more pass through the decoder. At 10 ms
# each, so many passes take under 1% of the two minutes between validations of `large` on 256 GPUs.
_MAX_OUTPUT_TOKENS = 96
_ROUGE_KINDS = ("rouge1", "rouge2", "rougeL")
_BITS_IN_A_BYTE = 8


@dataclass(frozen=True)
class _EncodedRow:
    """A labelled row, with all that is the same at every validation."""

    example: LabelledExample
    # The target is the first reference. Its `parts` are 1 for the tokens of text, and 0 for control ids.
    pair: TokenizedPair
    # These count the UTF-8 bytes of the text in the target, and those of them that became unknown tokens.
    reference_bytes: int
    unknown_bytes: int
    lead_rouge1: float


class Probe:
    """Scores a model's greedy summaries by ROUGE, and the references by its loss. Each rank takes a share of the rows.

    The loss is given in bits per byte, so that it compares across vocabularies. Control ids do not count. An unknown
    token does not say which text it stands for, so each byte of that text costs 8 more bits.
    """

    def __init__(
        self,
        examples: Sequence[LabelledExample],
        settings: PretrainSettings,
        spec: ModelSpec,
        tokenizer: ModelTokenizer,
        marks: PretrainingTokens,
        asking: Decoding,
        language: str,
        world: World,
    ) -> None:
        self._settings, self._spec, self._tokenizer, self._marks = settings, spec, tokenizer, marks
        self._language, self._world = language, world
        self._row_count = len(examples)
        self._asking = asking

        references = [example.references[0] for example in examples]
        known = find_known_dataset(str(settings.probe))
        self._lead_sentences = known.lead_sentences if known else median_sentences(references, language)
        longest_reference = max(len(tokenizer.encode_target(text, settings.target_tokens).ids) for text in references)
        self._output_tokens = min(longest_reference, _MAX_OUTPUT_TOKENS)

        rows = [self._encode(examples[index]) for index in world.share(len(examples))]
        self._rows = sorted(rows, key=lambda row: -len(row.pair.source))  # Similar lengths need the least padding.

    def describe(self) -> str:
        """Return the line that tells the user what is scored."""
        return (
            f"Probe: {self._row_count:,} rows of {self._settings.probe}, with greedy summaries of up to "
            f"{self._output_tokens} tokens, beside LEAD-{self._lead_sentences}."
        )

    # Scoring

    def score(self, model: Network, budget: MicroBatchBudget) -> dict[str, float]:
        """Return the scores over all rows, by the names under which they are logged. All ranks must call this."""
        rank_sums = self._world.run_on_all_ranks(lambda: self._sum_scores(model, budget))
        totals = self._world.gather_numbers(list(rank_sums.values())).sum(0).tolist()
        sums = dict(zip(rank_sums, totals, strict=True))

        scores = {f"probe_{name}": sums[name] / self._row_count for name in (*_ROUGE_KINDS, "lead_rouge1")}
        if sums["bytes"]:
            scores["probe_bits_per_byte"] = sums["bits"] / sums["bytes"]
        return scores

    def _sum_scores(self, model: Network, budget: MicroBatchBudget) -> dict[str, float]:
        """Return the sums over this rank's rows, which may be none."""
        rows = self._rows
        rouge_by_row = [
            rouge_f1(summary, row.example.references, self._language)
            for summary, row in zip(self._summarize(model), rows, strict=True)
        ]
        unknown_bits = _BITS_IN_A_BYTE * sum(row.unknown_bytes for row in rows)
        return {
            **{kind: sum(scores[kind] for scores in rouge_by_row) for kind in _ROUGE_KINDS},
            "lead_rouge1": sum(row.lead_rouge1 for row in rows),
            "bits": self._reference_nats(model, budget) / math.log(2) + unknown_bits,
            "bytes": sum(row.reference_bytes for row in rows),
        }

    def _summarize(self, model: Network) -> list[str]:
        """Return the greedy summary of each of this rank's rows, in batches that fit the free memory."""
        if not self._rows:
            return []
        decoding = greedy_decoding(self._spec, self._marks, self._rows[0].pair, self._output_tokens)
        searcher = TorchSearcher(model, self._tokenizer.size, decoding)
        summaries: list[str] = []
        while remaining := self._rows[len(summaries) :]:
            batch_size = max(searcher.max_batch_size(len(remaining[0].pair.source)), 1)
            batch = remaining[:batch_size]
            outputs = searcher.generate([row.pair.source.tolist() for row in batch], min_tokens=0)
            for tokens, row in zip(outputs, batch, strict=True):
                summaries.append(self._tokenizer.decode_summary(tokens, row.example.document))
        return summaries

    def _reference_nats(self, model: Network, budget: MicroBatchBudget) -> float:
        """Return the negative log probability of the text of this rank's references."""
        nats = 0.0
        for host_batch in self._spec.micro_batches([row.pair for row in self._rows], budget):
            batch = host_batch.to(self._world.device)
            _, token_losses = model.losses(batch)
            nats += (token_losses.double() * batch.parts).sum().item()
            PULSE.beat()
        return nats

    # From rows to ids

    def _encode(self, example: LabelledExample) -> _EncodedRow:
        source = self._tokenizer.encode_document(example.document, self._asking).ids
        reference = self._fitting_beginning(example.references[0])
        target = self._tokenizer.encode_target(reference, self._settings.target_tokens).ids
        special = self._marks.target
        is_text = np.zeros(len(target), np.int64)
        is_text[len(special.before) : len(target) - len(special.after)] = 1

        lead_summary = lead(example.document, self._lead_sentences, self._language)
        PULSE.beat()
        return _EncodedRow(
            example=example,
            pair=TokenizedPair(np.array(source), np.array(target), parts=is_text),
            reference_bytes=len(reference.encode()),
            unknown_bytes=self._count_unknown_bytes(reference) if self._tokenizer.unknown in target else 0,
            lead_rouge1=rouge_f1(lead_summary, example.references, self._language)["rouge1"],
        )

    def _fitting_beginning(self, reference: str) -> str:
        """Return the words of a reference that fit a target, so that the loss and the bytes are of the same text."""

        def is_cut(characters: int) -> bool:
            return self._tokenizer.encode_target(reference[:characters], self._settings.target_tokens).cut

        if not is_cut(len(reference)):
            return reference
        fitting = bisect.bisect(range(1, len(reference)), False, key=is_cut)
        whole_words = reference[: fitting + 1].rpartition(" ")[0]
        return whole_words or reference[:fitting]  # Some scripts have no spaces.

    def _count_unknown_bytes(self, text: str) -> int:
        """Return the bytes of the characters that the vocabulary lacks."""
        tokenizer, limit = self._tokenizer, self._settings.target_tokens
        characters = unicodedata.normalize("NFC", text)  # An accent may be known only as a part of its letter.
        lacking = {each for each in set(characters) if tokenizer.unknown in tokenizer.encode_target(each, limit).ids}
        return sum(len(character.encode()) for character in characters if character in lacking)


def greedy_decoding(spec: ModelSpec, marks: PretrainingTokens, pair: TokenizedPair, max_tokens: int) -> Decoding:
    """Return the options of a greedy search that begins and ends as the target of a training pair does."""
    (batch,) = spec.micro_batches([pair], UNLIMITED)
    return Decoding(
        start_token=int(batch.target.tokens[0]),
        forced_first=next(iter(marks.target.before), None),
        end_tokens=(marks.target.after[0],),
        target_tokens=max_tokens,
    )
