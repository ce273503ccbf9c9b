"""The modules that a rehearsal watches, also where it runs the code of commit 98635b6, which had them elsewhere."""

import importlib
import importlib.util

IS_FIRST_RELEASE = importlib.util.find_spec("gapsum.training._loop") is not None

loop = importlib.import_module("gapsum.training._loop" if IS_FIRST_RELEASE else "gapsum.training.loop")
saving = importlib.import_module("gapsum.training._saving" if IS_FIRST_RELEASE else "gapsum.training.checkpoint.saving")
