"""Define the --checker flag and the constants that all users of a checker share."""

from dataclasses import dataclass

from gapsum.commands.settings import Settings, setting
from gapsum.io.models.model_source import fetch_model
from gapsum.runtime.errors import GapsumError

DEFAULT_CHECKER = "MoritzLaurer/DeBERTa-v3-base-mnli-fever-anli"
# This checker has no model, and scores by word overlap.
WORDS_CHECKER = "words"
CHECKER_HELP = (
    f"the model that checks facts: an NLI model, a MiniCheck or a Flan-T5; '{WORDS_CHECKER}' compares words instead "
    f"(default: {DEFAULT_CHECKER})"
)
# A summary with at least this support counts as supported.
SUPPORT_THRESHOLD = 0.5
# A row has this key, with the reason as its value, if the checker cannot read the row.
UNCHECKED_KEY = "unchecked"


def fetch_checker(name: str | None) -> None:
    """Download the checker's model, if it has one. None stands for the default checker."""
    if name != WORDS_CHECKER:
        fetch_model(name or DEFAULT_CHECKER, weights=True)


@dataclass(frozen=True, kw_only=True)
class CheckerSettings(Settings):
    """Adds --checker to the settings of a command that can score support."""

    checker: str | None = setting(CHECKER_HELP, None, metavar="MODEL", topic="Support")

    def _refuse_unused_checker(self, is_used: bool, flags: str) -> None:
        """Raise if --checker is given but would do nothing. `flags` names the options that would use it."""
        if self.checker is not None and not is_used:
            raise GapsumError(
                f"--checker scores support, which nothing asks for. Give {flags}, or leave --checker out."
            )
