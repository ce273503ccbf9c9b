"""The names of what `rank.py` watches. With `AGAINST=COMMIT` it may run on a commit that has other ones."""

from gapsum.training.loop import Loop

if hasattr(Loop, "train_step"):
    from gapsum.training.optim.optimizer import OptimizerStep

    TRAIN_STEP, FORWARD_BACKWARD = "train_step", "forward_backward"
    # The phase of a step under which the calls within each of the engine's methods are counted.
    ENGINE_PHASES = {"forward_backward": "accumulate", "reduce_gradients": "step", "step": "step"}

    def batch_of(pending):
        return pending.batch.result()

    def optimizers_of(engine):
        return engine.optimizers

else:  # As in commit 309393c.
    from gapsum.training.optim.step import Step as OptimizerStep  # noqa: F401

    TRAIN_STEP, FORWARD_BACKWARD = "_train_on", "accumulate"
    ENGINE_PHASES = {"accumulate": "accumulate", "step": "step"}

    def batch_of(batch):
        return batch

    def optimizers_of(engine):
        return engine.rules
