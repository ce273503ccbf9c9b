"""Takes the credentials out of URLs: a password, a token in the query, or a presigned URL's signature.

A URL stays whole in memory, where it is needed to open the file. Whatever is stored, shown, sent or compared goes
through `redact` first. All signatures of one object give the same result, so a job continues with a fresh one.
"""

import hashlib
import re
from collections.abc import Mapping
from typing import Any

# The user name and the password before a URL's host.
_USER_INFO = re.compile(
    r"""(?P<scheme>\b[a-z][a-z0-9+]*://)
    (?P<user> [^\s/?]*(?=@)                          # Up to the last @ before the path,
      | [^\s/?:@\[]*:(?!:|\d*(?:[/?\s]|$))[^\s@]*    # or a password with a / or ? that was not escaped.
    )@""",
    re.IGNORECASE | re.VERBOSE,
)
# A URL's query, without any punctuation after it. No scheme is needed, since messages also name files by a URL's end.
_QUERY = re.compile(r"""(?<=\S)\?([^\s<>]*[^\s"<>'`.,:;)\]])""")
# Parameters that grant access, and those that a signer adds and so change with every signature.
_CREDENTIAL_NAME = re.compile(
    r"""[\w.-]*(token|secret|signature|passw(or)?d|credentials?|access_?key_?id|access_?id)[\w.-]*
    | ([\w.-]*[_.-])?(sig|sign|auth|authorization|key|pass|pwd|jwt|hmac|session|ticket|expires?|expiry|exp)
    | (api|access|auth|rl|resource)key | (temp|o)auth\w* | session_?id | code | nonce | md5 | policy | key-pair-id
    | x-(amz|goog|oss|obs|cos|tos)-[\w-]+ | q-[\w-]+ | temp_url_\w+ | hdn(ts|ea|tl)""",
    re.IGNORECASE | re.VERBOSE,
)
# The other fields of Azure's shared access signatures, whose names are too short to mean that without `sig`.
_AZURE_NAME = re.compile(r"s(v|s|r|rt|p|pr|t|e|es|i|ip|dd|cid|[au]?[uk]oid|duoid|k[tesv]|ktid|kdutid)|rsc[cdelt]")
# Parameters that say which object is meant.
_OBJECT_NAME = re.compile(r"(version_?|file_?)?id|file(name)?|path|name|ref|revision|version|generation", re.IGNORECASE)
# `key` and `code` are no credentials where they name a data file or a language.
_HARMLESS_PARAMETER = re.compile(r"key=[\w%/.-]+\.(csv|tsv|jsonl?|txt|parquet|xlsx|gz|zst|bz2|xz)|code=[a-z]{2,3}")
# A long value with a digit, which may be a token or an id.
_OPAQUE_VALUE = re.compile(r"(?=.*\d)[\w%+=/.~-]{20,}")
# A string that is a URL and nothing else, perhaps as NAME=URL or --flag=URL.
_WHOLE_URL = re.compile(r"\S*://[^\n]*")


def redact(text: str) -> str:
    """Return a URL, or a message that names URLs, without their credentials.

    It is not for a document's own text, whose links must stay as they are.
    """
    without_user_info = _USER_INFO.sub(_redact_user_info, text)
    return _QUERY.sub(_redact_query, without_user_info)


def redact_values(value: Any) -> Any:
    """Return a copy of JSON-like data in which every string that is a URL is redacted."""
    if isinstance(value, str):
        return redact(value) if "://" in value and _WHOLE_URL.fullmatch(value) else value
    if isinstance(value, Mapping):
        return {redact_values(key): redact_values(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [redact_values(item) for item in value]
        return items if isinstance(value, list) else tuple(items)
    return value


def has_credentials(text: str) -> bool:
    """Return whether `redact` would take anything out of the text."""
    return redact(text) != text


def _redact_user_info(match: re.Match[str]) -> str:
    """Return the beginning of a URL without its user name and password, if they are secret.

    On the web, a user name alone is often a token. Elsewhere it is part of the address, as in abfs://container@host.
    """
    is_secret = ":" in match["user"] or match["scheme"].lower() in ("http://", "https://")
    return match["scheme"] if is_secret else match[0]


def _redact_query(match: re.Match[str]) -> str:
    """Return a query without its credentials. Parameters that say which object is meant, such as `?part=2`, stay."""
    parameters = [parameter.partition("=") for parameter in match[1].split("&")]
    has_azure_signature = any(name == "sig" for name, _, _ in parameters)
    kept = []
    for name, equals, value in parameters:
        is_part_of_azure_signature = has_azure_signature and _AZURE_NAME.fullmatch(name)
        if not equals:
            kept.append(_digest_if_opaque(name))
        elif _OBJECT_NAME.fullmatch(name) or _HARMLESS_PARAMETER.fullmatch(f"{name}={value}"):
            kept.append(f"{name}={value}")
        elif not _CREDENTIAL_NAME.fullmatch(name) and not is_part_of_azure_signature:
            kept.append(f"{name}={_digest_if_opaque(value)}")
    return "?" + "&".join(kept) if kept else ""


def _digest_if_opaque(value: str) -> str:
    """Replace a long value by a digest, which hides it if it is a token and tells objects apart if it is an id."""
    if not _OPAQUE_VALUE.fullmatch(value):
        return value
    return "~" + hashlib.sha256(value.encode()).hexdigest()[:12]
