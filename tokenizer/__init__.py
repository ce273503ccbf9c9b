"""This package trains, compares and uses vocabularies, and gives a trained model a new one.

Only the names in `__all__` are public.
"""

from tokenizer.adapting.command import AdaptSettings, adapt_tokenizer
from tokenizer.adapting.report import AdaptReport
from tokenizer.compare import ComparedTokenizer, CompareSettings, ComparisonReport, compare_tokenizers
from tokenizer.tokenizer import Tokenizer
from tokenizer.train import TokenizerReport, TokenizerSettings, train_tokenizer
from tokenizer.vocabulary import VocabularySizeError

__all__ = [
    "AdaptReport",
    "AdaptSettings",
    "CompareSettings",
    "ComparedTokenizer",
    "ComparisonReport",
    "Tokenizer",
    "TokenizerReport",
    "TokenizerSettings",
    "VocabularySizeError",
    "adapt_tokenizer",
    "compare_tokenizers",
    "train_tokenizer",
]
