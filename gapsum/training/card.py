"""A trained model's card: where it came from, and what its task has to say."""

from gapsum.io.model_card import card_text, save_card, shown_name
from gapsum.io.model_source import canonical_path
from gapsum.training.description import JobDescription
from gapsum.training.task import Task


def write_card(job: JobDescription, task: Task, step: int, folder: str) -> None:
    settings, init = job.settings, getattr(job.settings, "init", None)
    base = init and canonical_path(init)
    origin = (
        f"`gapsum {job.command}` trained it from {shown_name(base) if base else 'random weights'}, for {step:,} steps "
        f"with {settings.optimizer}, batches of {settings.batch_size:,} and a rate of {settings.learning_rate:g}."
    )
    origin += f" Only LoRA adapters of rank {settings.lora} were trained." * bool(settings.lora)
    card = card_text({"Origin": origin, **task.card_sections()}, base=base)
    save_card(folder, card)
