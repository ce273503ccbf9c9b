"""Holds the published scaling laws. All were fitted on decoders, and none on gap sentences."""

import math

from gapsum.training.costs import REPEAT_DECAY, discounted

# loss = E + A / N^alpha + B / D^alpha, as Muennighoff and others (2023) fitted it on C4.
_FLOOR = math.exp(0.6254804)
_SIZE_COEFFICIENT = math.exp(6.255414)
_TOKEN_COEFFICIENT = math.exp(7.3049974)
_EXPONENT = 0.3526596
# For a decoder, that loss is lowest at about 20 tokens for each parameter.
_TOKENS_PER_PARAMETER = (_TOKEN_COEFFICIENT / _SIZE_COEFFICIENT) ** (1 / _EXPONENT)
# The parameters beyond those that the distinct tokens support lose their worth as repeats do, but sooner.
_EXCESS_PARAMETER_DECAY = 5.309743
# The smallest and the largest model behind that fit.
FITTED_PARAMETERS = (7e6, 9e9)

# From here on, a further epoch is worth less than 1/e of new text.
MAX_USEFUL_EPOCHS = math.floor(1 + REPEAT_DECAY)
# So many epochs are worth nearly as much as new text.
HARMLESS_EPOCHS = 4

# nanochat's best batch for one length of training, both in tokens, and the power by which it grows with the length.
_REFERENCE_BATCH, _REFERENCE_TOKENS, _BATCH_EXPONENT = 2**19, 1.32e9, 0.383


def published_loss(parameters: float, effective_tokens: float, distinct_tokens: float) -> float:
    """Return a decoder's loss on C4. `effective_tokens` counts the repeated tokens at their worth."""
    supported_parameters = distinct_tokens / _TOKENS_PER_PARAMETER
    effective_parameters = supported_parameters * discounted(parameters / supported_parameters, _EXCESS_PARAMETER_DECAY)
    of_size = _SIZE_COEFFICIENT / math.pow(effective_parameters, _EXPONENT)
    of_tokens = _TOKEN_COEFFICIENT / math.pow(effective_tokens, _EXPONENT)
    return _FLOOR + of_size + of_tokens


def max_useful_parameters(distinct_tokens: float) -> float:
    """Return the size from which a further parameter is worth less than 1/e of one that the text supports."""
    return (1 + _EXCESS_PARAMETER_DECAY) * distinct_tokens / _TOKENS_PER_PARAMETER


def published_batch_tokens(tokens: float) -> float:
    """Return the best batch, in tokens, for a run of so many tokens."""
    return _REFERENCE_BATCH * math.pow(tokens / _REFERENCE_TOKENS, _BATCH_EXPONENT)
