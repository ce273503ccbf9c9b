"""This package trains and uses SentencePiece vocabularies in PEGASUS's id layout.

Only the names in `__all__` are public.
"""

from tokenizer.compare import ComparedTokenizer, CompareSettings, ComparisonReport, compare_tokenizers
from tokenizer.tokenizer import Tokenizer
from tokenizer.train import TokenizerReport, TokenizerSettings, train_tokenizer
from tokenizer.vocabulary import VocabularySizeError

__all__ = [
    "CompareSettings",
    "ComparedTokenizer",
    "ComparisonReport",
    "Tokenizer",
    "TokenizerReport",
    "TokenizerSettings",
    "VocabularySizeError",
    "compare_tokenizers",
    "train_tokenizer",
]
