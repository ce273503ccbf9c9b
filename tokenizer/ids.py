"""In PEGASUS's id layout, SentencePiece's ids above 1 are shifted by OFFSET to make room for control ids."""

PAD = 0
EOS = 1
MASK_SENTENCE = 2
MASK_WORD = 3
OFFSET = 103
UNKNOWN = 2 + OFFSET

# These are the names of the ids below UNKNOWN. Those after the masks are reserved and never used.
CONTROL_PIECES = ("<pad>", "</s>", "<mask_1>", "<mask_2>", *(f"<unk_{number}>" for number in range(2, OFFSET)))
UNKNOWN_PIECE = "<unk>"
LINE_BREAK_PIECE = "<n>"
WORD_START = "▁"
# The scores of the pieces that gapsum trains are multiples of this.
SCORE_STEP = 2**-7
