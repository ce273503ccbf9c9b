"""The flag that names a checker."""

from dataclasses import dataclass

from gapsum.commands.fetch import fetch_model
from gapsum.commands.settings import Settings, setting
from gapsum.runtime.errors import GapsumError

DEFAULT_CHECKER, WORDS_ALONE = "MoritzLaurer/DeBERTa-v3-base-mnli-fever-anli", "words"
CHECKER_HELP = f"an NLI model, a MiniCheck, a Flan-T5, or '{WORDS_ALONE}' for no model (default: {DEFAULT_CHECKER})"
# A summary with at least this support counts as supported.
SUPPORTED = 0.5
# The key that says why a summary has no support: its checker cannot read it.
UNCHECKED = "unchecked"


def fetch_checker(name: str | None) -> None:
    if name != WORDS_ALONE:
        fetch_model(name or DEFAULT_CHECKER, weights=True)


@dataclass(frozen=True, kw_only=True)
class CheckerSettings(Settings):
    checker: str | None = setting(f"what judges support: {CHECKER_HELP}", None, metavar="MODEL", topic="Support")

    def _require_use_of_checker(self, is_used: bool, flags: str) -> None:
        if self.checker is not None and not is_used:
            raise GapsumError(f"--checker judges support, which nothing asks for. Give {flags}.")
