"""Stops a run in this process at an exact step, as a scheduler's signal would."""

import os
import signal
from unittest import mock

from gapsum.training.loop import Loop


def stopping_after(step):
    """Within this context a run saves and exits with 75 after the step (2 or later). None never stops it."""
    train_on = Loop.train_step

    def train_and_stop(loop, *arguments):
        if loop.step + 2 == step:  # A request to stop takes effect after the step under way and the next.
            os.kill(os.getpid(), signal.SIGTERM)
        return train_on(loop, *arguments)

    return mock.patch.object(Loop, "train_step", train_and_stop)
