"""Keeps a quotation in one sentence with the speaker or the quoting particle that follows it.

In a script with capitals, a small letter shows that the sentence goes on. Elsewhere, and before a name, it takes a
particle, or a short clause with a verb of speaking.
"""

import functools
import re

from gapsum.text.stops.context import NO_END

_CLOSERS = "\"'”’“‘»«›‹」』"
_STOPS = "。．.？?！!؟।۔።"
_CLAUSE_END = f"[{_STOPS}，,،、]"
# A character within a clause. A colon or a quotation mark would make the clause introduce the next quotation.
_IN_CLAUSE = rf"[^{_STOPS}，,،、:：\n{_CLOSERS}「『]"


def _speaker(verbs: str, reach: int = 30) -> str:
    """Return a pattern for a short clause that ends in one of these verbs."""
    return rf"{_IN_CLAUSE}{{0,{reach}}}?(?:{verbs}){_CLAUSE_END}"


def _verb_first(verbs: str) -> str:
    """Return a pattern for a clause that begins with one of these verbs, and introduces no other quotation."""
    return rf"(?:{verbs})(?: {_IN_CLAUSE}{{1,30}})?{_CLAUSE_END}"


_ENGLISH_VERBS = (
    "asked|asks|said|says|replied|answered|shouted|cried|yelled|screamed|whispered|exclaimed|demanded|wondered|added"
    "|called|muttered|snapped|wrote|tweeted"
)
_ENGLISH_NAME = r"(?!(?:He|She|They|We|It|The|Nobody|No|And|But|Then)\b)(?:(?:Mrs?|Ms|Dr)\. )?(?:[A-Z][\w-]* ){1,3}"
# The look-behinds rule out "did not say", and nouns and verbs such as "novel", "street" and "know".
_CHINESE_VERBS = (
    "(?<![没沒不未])(?<![没沒]有)(?<![没沒]人)(?<![没沒]有人)(?<!不再)"
    "(?:(?<![小传傳学學听聽])[说說]|(?<![学學访訪顾顧疑])[问問]|(?<![知街味轨軌频頻管通渠报報隧跑])道|回答|(?<!回)答|喊|叫|嚷|吼"
    "|表示|指出|强调|強調|解释|解釋|补充|補充|介绍|介紹|回应|回應|回忆|回憶|感叹|感嘆|坦言|提醒|嘀咕|心想|(?<![名对對])[称稱]"
    "|(?:告诉|告訴|[对對][记記]者|[问問])(?:[记記]者|[我你他她][们們]?|[妈媽爸]{2}|大家)"
    r"|(?<![学學访訪顾顧疑])[问問](?![题題卷候世])\w{2,3})(?:[着著]|了?起[来來])?"
)
_JAPANESE_PARTICLES = (
    "と(?!ころ|ても|っても|にかく|もかく|もあれ|もに|うとう|なり|きどき|きには|りあえず|りわけ|くに|つぜん|たん|っさ|はいえ"
    "|んでも|ある|うぜん|おく)|そう(?:言|い)[っいう]|って|など|なんて|を|(?:[のがはにでもやへ]|から|より)(?![ぁ-ん])"
)
_JAPANESE_VERBS = (
    "(?:言|い)(?:った|う|いました)|(?:尋ね|たずね|答え|聞|訊|つぶや|呟|ささや)(?:い?た|き?ました)|叫(?:んだ|びました)"
)
_KOREAN_PARTICLES = (
    r"(?:이?라(?:고|며|는|면서)|하(?:고|며|면서|는)|고|며|면서)(?!\w)|(?<! )(?:[는은를을가이의와과에도]|등)"
)

# For each language, this matches what follows a quotation in the same sentence.
_CONTINUATIONS = {
    "am": r"ብሎ|ብላ|ብለው|ሲል|ስትል|ሲሉ|በማለት|(?:አለ|አለች|አሉ)(?!\w)",
    "ar": _verb_first(
        "(?:هكذا )?(?:قال|سأل|أجاب|صاح|صرخ|همس|تساءل|هتف|رد|أضاف)(?:ت|ها|ه|ني|تني)?|[يت](?:قول|سأل|جيب|ضيف)"
    ),
    "bn": "বলে |" + _speaker("বল(?:ল|লো|লেন)|বলেন|(?:জিজ্ঞেস|জিজ্ঞাসা) কর(?:ল|লো|লেন)"),
    "en": rf"{_ENGLISH_NAME}(?:{_ENGLISH_VERBS})(?: \w+ly| me| him| her| them| us| again| back)?(?:\.|, (?![\"“]))",
    "fa": _speaker("گفت|پرسید|پاسخ داد|جواب داد|فریاد زد"),
    "fi": _speaker(r" (?:kysyi|kysyy|sanoi|sanoo|huusi|vastasi|kuiskasi)"),
    "he": _verb_first("(?:אמר|שאל|צעק|לחש|קרא|הוסיפ|השיב)[הו]?|ענה|ענתה|ענו|הוסיף"),
    "hi": "कहकर |कहते हुए |" + _speaker("कहा|पूछा|बोल[ाीे]|चिल्ला(?:या|ई|ए)|(?:जवाब|उत्तर) दिया"),
    "ja": f"{_JAPANESE_PARTICLES}|{_speaker(_JAPANESE_VERBS, reach=16)}",
    "ka": r"(?:[-–—] ?)?(?:იკითხა|ჰკითხა|თქვა|უთხრა|უპასუხა|დაიძახა|იყვირა)(?!\w)",
    "kn": "ಎಂದ|ಎಂಬ|ಅಂತ ",
    "ko": f"{_KOREAN_PARTICLES}|{_speaker('(?:말했|물었|외쳤|대답했|소리쳤|속삭였)다', reach=16)}",
    "ml": "എന്ന(?!ാൽ|ാല്|ിട്ട)",
    "mr": "अस[ें] |" + _speaker("म्हणाल[ाीे]|विचारल[ें]"),
    "my": "ဟု|လို့",
    "ne": "भनेर|भन्दै|भनी |" + _speaker("भने|भनिन्|भन्नुभयो|सोधे|सोधिन्"),
    "ta": "என்ற|என்கிற|என[க்த்ச்ப்]* ",
    "te": "అని |అంటూ|అన్న",
    "th": r"[\u0e01-\u0e4e]{1,16}(?:ถาม|พูด|กล่าว|ตอบ|ตะโกน)(?!\S)",
    "ur": _speaker("کہا|پوچھا|بولا|بولی|بولے|جواب دیا"),
    "vi": _speaker(r" (?:hỏi|nói|đáp|hét|kêu|trả lời)"),
    "zh": rf"的(?![确確士])|之[类類]|{_speaker(_CHINESE_VERBS, reach=20)}",
}
_OPENERS = {"”": "“", "’": "‘", "」": "「", "』": "『", "»": "«"}
_MAX_QUOTATION_LENGTH = 400


@functools.cache
def _patterns(language: str) -> dict[str, re.Pattern[str]]:
    """Return for each stop a pattern that matches it where the sentence may go on.

    The group `letter` is the next word's first letter, whose case decides. `closer` is set if the words decide.
    """
    alternatives = []
    if language in _CONTINUATIONS:
        alternatives.append(rf"(?P<closer>[{_CLOSERS}]) ?(?:{_CONTINUATIONS[language]})")
    if language != "en":  # In English, sentencex looks at the case itself, and dashes begin the items of lists.
        after_quotation = rf" ?[{_CLOSERS}],? +(?:[-–—] *)?| +[-–—] *|(?<=[?!]) +"
        alternatives.append(rf"(?:{after_quotation})(?P<letter>[^\W\dA-Z\u10d0-\u10ff])")
    # English has a comma in place of the full stop before a speaker, and Greek asks with a semicolon.
    stops = {"en": "?!", "el": f"{_STOPS};\u037e"}.get(language, _STOPS)
    return {stop: re.compile(rf"{re.escape(stop)}(?=[?!？！]*(?:{'|'.join(alternatives)}))") for stop in stops}


def mark_quotation_ends(text: str, language: str) -> str:
    """Return the text with `NO_END` in place of each stop that ends a quotation, but not its sentence."""
    for stop, pattern in _patterns(language).items():
        if stop in text:
            text = pattern.sub(_judge, text)
    return text


def _judge(match: re.Match[str]) -> str:
    """Return what sentencex should see in place of the matched stop."""
    if match.lastgroup == "letter":
        goes_on = match["letter"].islower()
    else:
        goes_on = not _is_introduced(match.string, match.start("closer"))
    return NO_END if goes_on else match[0]


def _is_introduced(text: str, closer: int) -> bool:
    """Return whether a colon stands before the quotation that closes here, so that it has its speaker already."""
    start = max(closer - _MAX_QUOTATION_LENGTH, 0)
    opener = text.rfind(_OPENERS.get(text[closer], text[closer]), start, closer)
    return opener > 0 and text[start:opener].rstrip(" ").endswith((":", "："))
