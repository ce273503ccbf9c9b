"""The prefixes that mail programs and gateways put before a subject, such as "Re:" and "[EXTERNAL] FW:"."""

import re
from typing import Literal

_REPLY = "re|aw|sv|antw|odp|res|r|rif|vá|ynt|bls|απ|отв|ответ|השב|رد|回复|答复|回覆|返信|회신|답장"
_FORWARD = "fwd?|wg|tr|rv|enc|doorst|i|vb|vs|vl|pd|fs|ilt|πρθ|转发|轉寄|転送|전달"
_COLON = r"(?:\[\d+\]|\(\d+\))? ?[:：] ?"
_TAG = r"\[[^\]:]*\]|\([^)]*\)|\{[^}]*\}|\*+[^*]+\*+|\b(?:ext\w*|spam|caution|secure|urgent)\b"
_TAGS = rf"(?:{_TAG}|[^\w\[({{*])*+\[?"
_FIRST_PREFIX = re.compile(rf"(?i){_TAGS}(?:(?P<reply>{_REPLY})|(?P<forward>{_FORWARD})|(?P<unknown>\w+)){_COLON}")
_PREFIXES = re.compile(rf"(?i)(?:{_TAGS}(?:{_REPLY}|{_FORWARD}){_COLON})+")


def kind_of_message(subject: str) -> Literal["reply", "forward", "unknown"] | None:
    """Return what the subject's first prefix says that the message is, or None if it has no prefix."""
    prefix = _FIRST_PREFIX.match(subject)
    if (prefix and prefix["forward"]) or subject.lower().endswith("(fwd)"):
        return "forward"
    if prefix is None:
        return None
    return "reply" if prefix["reply"] else "unknown"


def topic_of(subject: str) -> str:
    """Return the subject without the prefixes of replies and forwards, and without the tags before those."""
    prefixes = _PREFIXES.match(subject)
    if prefixes is None:
        return subject
    topic, is_bracketed = subject[prefixes.end() :], prefixes[0].count("[") > prefixes[0].count("]")
    return topic.removesuffix("]") if is_bracketed else topic  # Thunderbird writes "[Fwd: Plan]".
