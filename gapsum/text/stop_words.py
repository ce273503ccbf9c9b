"""Lists English function words, in the form that `gapsum.text.words.words` gives: "didn't" is "didn" and "t"."""

_ARTICLES_AND_QUANTIFIERS = """
a an the this that these those all any both each either every few many more most much neither no other own same
several some such
"""
_PRONOUNS = """
i me my mine myself we us our ours ourselves you your yours yourself yourselves he him his himself she her hers
herself it its itself they them their theirs themselves what which who whom whose
"""
_AUXILIARIES = """
am is are was were be been being have has had having do does did doing can cannot could might must shall should
will would
"""
_PREPOSITIONS = """
about above across after against along among around at before behind below between by down during for from in into
of off on onto out over since through to toward towards under until up upon with within without
"""
_CONJUNCTIONS_AND_ADVERBS = """
and although as because but if nor or so than though unless whether while yet again also even ever here how just not
now once only then there too very when where why
"""
_CONTRACTIONS = "d ll m re s t ve aren couldn didn doesn don hadn hasn haven isn mustn shouldn wasn weren wouldn"

STOP_WORDS = frozenset(
    word
    for group in (
        _ARTICLES_AND_QUANTIFIERS,
        _PRONOUNS,
        _AUXILIARIES,
        _PREPOSITIONS,
        _CONJUNCTIONS_AND_ADVERBS,
        _CONTRACTIONS,
    )
    for word in group.split()
)
