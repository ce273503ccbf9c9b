"""Removes the earlier messages from the body of a reply. Whatever may be the sender's own text is kept.

quotequail knows the phrases and header names of mail programs, but it also takes a memo or an itinerary for history.
So it is only asked about the lines that have the shape of a marker, and does not cut the body itself. A marker opens an
earlier message: it is an attribution ("On Monday, Ann wrote:") or a block of headers ("From: ... Sent: ...").
"""

import functools
import itertools
import re

_FORWARDED = r"(?i:forwarded|weitergeleitet|transféré|réexpédié|reenviado|encaminhad|inoltrat|doorgest|vidare|videres)"
_ADDRESS = r"<\s?[^\s@]+@\S+\s?>"
_CLOCK = r"\d[:.]\d\d"
_DATED = rf"(?=.*{_CLOCK})(?=.*(?:\d{{4}}|\d[/.]\d+[/.]\d))"
_RULE = rf" *+(?:[-_]{{2}}.*[-_]{{2}}|(?=.*{_FORWARDED}).*:)\n+"  # As in "---- Original Message ----".
_HEADER = r"[ \t]*\*?\w+(?:[ -]\w+)?\s?[:：].*\n(?:(?:[ \t]++\S.*|(?=.*@).*[>;,])\n)*"
# A long address may push the end of an attribution onto a second line.
_ATTRIBUTION = rf"(?!>)(?:{_DATED}.{{,200}}(?<![.!?:])\n(?!.*{_CLOCK}))?.{{,250}}[:：]\n"
# A match is only a candidate, which `_is_marker` then judges.
_MARKER = re.compile(rf"(?m)^(?P<rule>{_RULE})?(?:(?P<headers>(?:{_HEADER}){{2,}})|(?P<attribution>{_ATTRIBUTION}))\n*")
_QUOTED_LINES = re.compile(r"(?m)(?P<colon>[:：]\n+)?^(?:[ \t]*>.*\n)+")
_PROMPTS_OR_COMPARISONS = re.compile(r"(?:[ \t]*(?:>>> |>=|> ?[$€£]?\d).*\n)+")
_QUOTED_FORWARD = re.compile(rf"(?m)^(?=.*{_FORWARDED}).*:\n+(?:>.*\n)+")
_ANNOUNCES_ANSWERS = re.compile(
    r"(?i)\b(?:my (?:comments|answers|responses|replies|notes)|(?:comments|answers) follow|answered (?:each|every|all)"
    r"|below|fyi|in[- ]?line|in (?:red|blue|green|bold|caps|colou?r|the text)|unten|im text|ci-dessous"
    r"|en rouge|abajo|abaixo|sotto|hieronder|nedan|neden\w+|poniżej|ниже)\b|下記|如下"
)
_NAME_TAG = r"\[(?!(?i:ext))(?:[A-Z]{2,3}|[A-Z][a-z]+(?: [A-Z][a-z]+)?)\]"  # "[AB]" or "[Ann]", but not "[External]".
_ONLY_SIGNATURE = re.compile(r"\s*(?:--|__|\Z)")
_ONLY_GREETING = re.compile(r"(?:.*,)?")


def remove_history(body: str, subject: str, sender: str) -> str:
    """Return what the sender, known by a first name, wrote above, between or within the earlier messages."""
    marker = _first_marker(body, subject, sender)
    opening = marker or next(filter(_is_quotation, _QUOTED_LINES.finditer(body)), None)
    if opening is None:
        return body
    above = body[: opening.start()]
    history = body[marker.end() if marker else opening.start() :]
    history_without_markers = remove_markers(body[opening.start() :], subject, sender)

    is_quoted = history.lstrip().startswith(">")
    announces_answers = _ANNOUNCES_ANSWERS.search(above)
    if is_quoted:
        between_quotations = _QUOTED_LINES.sub(_drop_quotation, history_without_markers)
        answers_must_be_within = announces_answers and _ONLY_SIGNATURE.match(between_quotations)
    else:
        between_quotations = ""
        answers_must_be_within = announces_answers or _ONLY_GREETING.fullmatch(above.strip())
    is_forwarded = re.search(_FORWARDED, opening[0].partition("\n")[0])
    if answers_must_be_within or is_forwarded or _has_tagged_answers(history, subject, sender, is_quoted):
        return f"{above}\n{history_without_markers}"
    return f"{above}\n{between_quotations}"


def remove_markers(body: str, subject: str, sender: str) -> str:
    """Return the text of all messages in the body, without their headers, which would give the subject away."""

    def drop_marker(candidate: re.Match[str]) -> str:
        return _text_after_headers(candidate) if _is_marker(candidate, subject, sender) else candidate[0]

    unquoted = _QUOTED_FORWARD.sub(lambda forward: re.sub("(?m)^> ?", "", forward[0]), body)
    return _MARKER.sub(drop_marker, unquoted)


def _has_tagged_answers(history: str, subject: str, sender: str, is_quoted: bool) -> bool:
    """Tell whether the latest earlier message has answers typed into it, behind tags such as "[AB]" or "Ann:"."""
    older_marker = _first_marker(history, subject, sender)
    latest_message = history[: older_marker.start()] if older_marker else history
    tags = [_NAME_TAG]
    if sender:
        tags.append(rf"^[> ]*{re.escape(sender)} ?[:>]")
    if not is_quoted:
        tags.append(r"^ *(?:[-=]+>|>>)")  # Arrows, such as "-->".
    return any(re.search(tag, latest_message, re.MULTILINE) for tag in tags)


def _text_after_headers(marker: re.Match[str]) -> str:
    """Return the lines after a marker's last known header. A message may begin with "Warning: ..." and no gap."""
    lines = (marker["headers"] or "").splitlines(keepends=True)
    names = [_header_name(line.casefold()) for line in lines]
    if "subject" not in names:  # In an unknown language, any line may be the subject.
        return "\n"
    last_header = max(number for number, name in enumerate(names) if name)
    # The last header may go on over further lines.
    text = "".join(itertools.dropwhile(lambda line: not re.match(_HEADER, line), lines[last_header + 1 :]))
    return f"\n{text}\n" if text else "\n"


def _is_quotation(lines: re.Match[str]) -> bool:
    """Tell whether lines behind ">" are history. They are not after a colon, or if they are prompts or comparisons."""
    return not lines["colon"] and not _PROMPTS_OR_COMPARISONS.fullmatch(lines[0])


def _drop_quotation(lines: re.Match[str]) -> str:
    return "\n" if _is_quotation(lines) else lines[0]


def _first_marker(body: str, subject: str, sender: str) -> re.Match[str] | None:
    return next((marker for marker in _MARKER.finditer(body) if _is_marker(marker, subject, sender)), None)


def _is_marker(marker: re.Match[str], subject: str, sender: str) -> bool:
    """Tell whether a match of _MARKER really opens an earlier message."""
    import quotequail

    if marker["headers"]:
        title = (marker["rule"] or "").strip("_ \n")
        has_title = bool(title and (quotequail.unwrap(title[:200]) or re.search(_FORWARDED, title)))
        return _are_mail_headers(marker["headers"].casefold().splitlines()[:30], has_title, subject, sender)
    line = " ".join(marker["attribution"].split())
    is_known_phrase = (quotequail.unwrap(line) or {}).get("type") == "reply"
    following = marker.string[marker.end() : marker.end() + 20]
    if following.lstrip().startswith(">"):
        return is_known_phrase or bool(re.search(rf"{_ADDRESS}|^{_DATED}|^(?:[A-Z]\S* ){{1,4}}(?:wrote|writes):", line))
    # Minutes say "On 3 March at 10:15 the auditor wrote:" too, so unquoted text needs a program's exact form.
    return is_known_phrase and bool(re.search(rf"{_ADDRESS}|{_CLOCK}(?: [AP]M)?, [A-Z]", line))


def _are_mail_headers(lines: list[str], has_title: bool, subject: str, sender: str) -> bool:
    """Tell whether the lines are the headers of an earlier message.

    Without a title such as "Original Message", they must be Outlook's: sender, date, and this thread's subject.
    """
    # Memos and itineraries have "From" and "Date" too. A program adds an address or a time of day, or writes "Sent".
    if not has_title and lines[1].startswith(("date", "datum")) and not re.search(rf"@|{_CLOCK}", "".join(lines)):
        return False
    names = [_header_name(line) for line in lines]
    if has_title and "from" in names and ("subject" in names or names[1] == "date"):
        return True
    second_is_date = names[1] == "date" or (names[1] is None and re.search(r"\d", lines[1]))
    if names[0] not in ("from", None) or not second_is_date:
        return False
    if "subject" in names:
        earlier_subject = lines[names.index("subject")]
        return _topic(earlier_subject) in subject.casefold() or _topic(subject) in earlier_subject
    if names[:3] == ["from", "date", "to"] and sender and sender.casefold() in lines[2]:
        return True
    # In a language that quotequail lacks, only the values tell.
    names_thread = _topic(subject) and any(line.endswith(_topic(subject)) for line in lines[3:])
    return bool(names_thread and re.search(rf"@|{_CLOCK}", lines[0] + lines[1]))


def _header_name(line: str) -> str | None:
    """Return the English name of the header in this line, if it has one."""
    label, colon, _ = line.replace("：", ":").partition(":")
    return _english_name(" ".join(label.split())[:200]) if colon else None


@functools.lru_cache(maxsize=1024)
def _english_name(label: str) -> str | None:
    """Ask quotequail for the English name of a header."""
    import quotequail

    known = quotequail.unwrap(f"{label}: -\nReply-To: -") or {}  # quotequail needs two headers, so one is added.
    return next((name for name in ("from", "date", "to", "cc", "subject") if name in known), None)


def _topic(subject: str) -> str:
    """Return what follows the last colon or bracket of a subject, which drops prefixes in any language."""
    return re.split(r"[:：\]]", subject.casefold())[-1].strip("* ")
