"""Divides documents into windows at sentence ends. All bounds here count tokens, unless they are said not to."""

import numpy as np
from numpy.typing import NDArray

from pretrain.gaps.compiled import compiled
from pretrain.gaps.scoring import Bounds, Int32s

# A window of one sentence teaches nothing, so a sentence that is too long becomes parts of which several fit.
_PARTS_PER_WINDOW = 4


@compiled
def divide_long_sentences(sentences: Bounds, tokens: Int32s, word_starts: NDArray[np.bool_], limit: int) -> Bounds:
    """Return new sentence bounds, of which none are more than `limit` tokens apart.

    A longer sentence is cut into parts of about equal length. A cut falls before a word, unless the word is very long.
    """
    longest_part = max(1, limit // _PARTS_PER_WINDOW)
    bounds = np.zeros(len(tokens) + 1, np.int64)
    count = 1
    for sentence in range(len(sentences) - 1):
        start, end = sentences[sentence], sentences[sentence + 1]
        too_long = end - start > limit
        while too_long and end - start > longest_part:
            # Both divisions round up.
            parts_left = -((start - end) // longest_part)
            part_length = -((start - end) // parts_left)
            cut = start + part_length
            # Move the cut back to the start of a word, by at most half a part.
            for earlier in range(cut, start + part_length // 2, -1):
                if word_starts[tokens[earlier]]:
                    cut = earlier
                    break
            bounds[count] = start = cut
            count += 1
        bounds[count] = end
        count += 1
    return bounds[:count]


@compiled
def divide_documents(sentences: Bounds, documents: Bounds, limit: int) -> Bounds:
    """Return the bounds of the fewest windows of at most `limit` tokens, of about equal length in each document.

    `documents` and the result count sentences. No sentence may be empty, or longer than `limit`.
    """
    bounds = np.zeros(len(sentences), np.int64)
    # earliest[k] is the first sentence from which k windows reach the document's end.
    earliest = np.empty(len(sentences), np.int64)
    count = 1
    for document in range(len(documents) - 1):
        start, end = documents[document], documents[document + 1]
        # Filling windows from the document's end backwards gives the number of windows that it needs.
        windows = 0
        earliest[0] = sentence = end
        while sentence > start:
            while sentence > start and sentences[earliest[windows]] - sentences[sentence - 1] <= limit:
                sentence -= 1
            windows += 1
            earliest[windows] = sentence
        # Going forwards, each window ends as near to an even share of the rest as `earliest` and the limit allow.
        for windows_left in range(windows, 0, -1):
            even_end = sentences[start] + (sentences[end] - sentences[start]) / windows_left
            cut = max(earliest[windows_left - 1], start + 1)
            while (
                cut < end
                and sentences[cut + 1] - sentences[start] <= limit
                and sentences[cut + 1] - even_end < even_end - sentences[cut]
            ):
                cut += 1
            bounds[count] = start = cut
            count += 1
    return bounds[:count]
