"""Describes the words around a dot, and knows the words that open a sentence."""

import re
from typing import NamedTuple

# sentencex sees one of these in place of a mark: it never ends a sentence at the first, and always at the second.
NO_END, END = "_", "!"

# With a capital, these pronouns, articles, prepositions and adverbs are no part of a name, so they open a sentence.
_CZECH_AND_SLOVAK = "a ale ani do je jeho na po potom pak to ten tento v ve vo z za od on ona oni dnes však tak"
_DANISH_AND_NORWEGIAN = (
    "den det de han hun jeg vi men og så da der i på for med til efter etter derefter deretter nu nå"
)
_SERBO_CROATIAN = (
    "on ona oni to taj ali zatim potom tada nakon u na za od он она они то али затим потом тада након у на"
)
_OPENER_LISTS = {
    "ar": "ثم كما لكن وقد وكان وكانت وفي وهو وهي ولم ومن وبعد وهذا وهذه ولكن لقد",
    "bg": "той тя те това но след тогава в на през",
    "bs": _SERBO_CROATIAN,
    "cs": _CZECH_AND_SLOVAK,
    "da": _DANISH_AND_NORWEGIAN,
    "de": """der die das den dem des ein eine einer einem einen eines er sie es ich du wir ihr man ihm ihn ihnen sein
        seine seiner seinem seinen ihre ihrer ihrem ihren mein meine unser unsere dies diese dieser dieses diesem diesen
        alle alles beide viele einige andere jeder jede jedes kein keine keiner niemand nichts wer was wo wie wann warum
        aber und oder doch denn sondern als wenn weil da dass ob obwohl während nachdem bevor in im an am auf aus bei
        beim bis durch für gegen mit nach ohne seit trotz über um unter von vom vor wegen zu zum zur zwischen laut neben
        ab dann danach davor dabei dafür dagegen daher damit darauf daraufhin darin darum davon dazu deshalb deswegen
        dennoch trotzdem außerdem zudem auch noch nur schon erst nicht nun jetzt heute gestern damals später zuvor
        zuerst zunächst zuletzt schließlich anschließend inzwischen seitdem seither bald dort hier so also somit jedoch
        allerdings leider vielleicht insgesamt bereits ebenso oft immer nie mehr sehr""",
    "el": "ο η το οι τα αυτός αυτή αυτό αλλά μετά στη στην στο όμως",
    "es": "el la los las él ella ellos yo un una pero luego después entonces en por no se su es sin",
    "fi": "hän he se ne tämä mutta sitten myös kun nyt",
    "fr": """il elle ils elles on je nous vous ce cet cette ces cela son sa ses le la les un une du des au mais et puis
        ensuite en dans pour par après avec selon l' c'""",
    "hr": _SERBO_CROATIAN,
    "hu": "a az ez egy ő ők de és aztán azután utána majd ekkor akkor most nem ott itt",
    "it": "il lo la le gli un una lui lei ma poi dopo in per non questo questa si",
    "lt": "jis ji jie tai bet tačiau vėliau tada po",
    "nb": _DANISH_AND_NORWEGIAN,
    "nl": "de het een hij zij ze ik we wij dit dat deze maar daarna toen in op er",
    "nn": _DANISH_AND_NORWEGIAN,
    "no": _DANISH_AND_NORWEGIAN,
    "pl": "on ona oni to ten ta ale potem później następnie wtedy w we na po z do od nie jego jej",
    "pt": "o os as ele ela eles eu um uma mas depois em no na por não",
    "ru": "он она оно они я мы это этот эта но а и потом затем тогда после в на с по его её их там так однако",
    "sk": _CZECH_AND_SLOVAK,
    "sl": "on ona to ta nato potem takrat toda v na po za",
    "sr": _SERBO_CROATIAN,
    "sv": "den det de han hon jag vi men och sedan då där i på efter",
    "tr": """o bu şu bunu bunun buna onu onun ona ben sen biz siz onlar ama ancak fakat ve sonra ardından daha şimdi
        bugün dün artık çünkü ayrıca yani her herkes hiç kimse bir böylece oysa yine""",
    "uk": "він вона вони я ми це цей але а і потім тоді після в у на з його її",
}
_OPENERS = {language: frozenset(words.split()) for language, words in _OPENER_LISTS.items()}
_NAME_PARTICLES = frozenset(
    ["le", "la", "les", "de", "du", "des", "den", "el", "lo", "los", "las"]
)  # As in "M. Le Gall".

_REACH = 48  # This many characters on each side of a dot hold the words that the rules look at.
_WORD_SEPARATOR = re.compile(r"""[(\[„“"«»‚‘'’]""")


class Dot(NamedTuple):
    """Holds the words around a dot, with their punctuation. A word is empty if the line has none there."""

    second_previous: str
    previous: str
    # The dot ends this word.
    word: str
    next: str
    second_next: str

    @classmethod
    def at(cls, text: str, position: int) -> "Dot":
        """Return the words around the dot at this position."""
        before = text[max(position - _REACH, 0) : position].rpartition("\n")[2]
        after = text[position + 1 : position + _REACH].partition("\n")[0]
        *_, second_previous, previous, word = "", "", "", *_WORD_SEPARATOR.sub(" ", before).rsplit(maxsplit=3)
        next_word, second_next, *_ = *after.split(maxsplit=2), "", ""
        return cls(second_previous, previous, word, next_word, second_next)

    def precedes_opener(self, language: str) -> bool:
        """Return whether the next word is one that shows a new sentence."""
        stem, apostrophe, _ = self.next.replace("’", "'").partition("'")  # French "l'homme" begins with "l'".
        word = (stem + apostrophe).rstrip(",").lower()
        if word not in _OPENERS.get(language, ()) or self.next.islower():
            return False
        return language == "de" or not (word in _NAME_PARTICLES and self.second_next[:1].isupper())
