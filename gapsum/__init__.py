"""What every gapsum package stands on. Only the names in `__all__` are public."""

from gapsum.runtime.errors import GapsumError

__all__ = ["GapsumError"]
