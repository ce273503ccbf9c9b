"""The versions of the rules for sentences and words. Work that is continued keeps the one that it was begun with."""

# Every line break ends a sentence, sentencex alone decides within a line, and each Thai character is a word.
FIRST_RULES = 1
TEXT_RULES = 2
