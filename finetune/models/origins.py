"""Tells the user which decoding settings are in force, and where each came from."""

from collections import defaultdict

from finetune.models.settings import Decoding

DEFAULTS = "gapsum's defaults"


def origins_line(decoding: Decoding, extracts: bool) -> str:
    """Settings that do nothing are left out, unless a flag gave them."""
    names = ["input_tokens", "sentences", "windows"] if extracts else ["input_tokens", "chunk_tokens"]
    if not extracts:
        names += ["target_tokens", "min_tokens"]
        names += ["beams", *(["alpha", "length_penalty"] if decoding.beams > 1 else []), "prefix"]
        names += ["repetition_penalty"] if decoding.repetition_penalty != 1 else []
        names += ["banned", "suppressed", "suppressed_first"]
    by_origin = defaultdict(list)
    for name in [*names, "blocked_ngram", "language"]:
        value, origin = getattr(decoding, name), decoding.origins.get(name, DEFAULTS)
        if value or origin == "flags":
            shown = f"{len(value):,} in all" if isinstance(value, tuple) else repr(value) if name == "prefix" else value
            spares = name == "min_tokens" and value and decoding.min_spares_short
            note = f" (not for documents under {2 * value} tokens)" if spares else ""
            by_origin[origin].append(f"{name.replace('_', '-')} {shown}{note}")
    return "Decoding " + "; ".join(f"from {origin}: {', '.join(parts)}" for origin, parts in by_origin.items())
