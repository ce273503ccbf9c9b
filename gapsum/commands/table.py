"""The table of commands. A command's module is named by a string, and imported only when it is called."""

import pkgutil
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from gapsum.runtime.errors import GapsumError

if TYPE_CHECKING:
    from gapsum.commands.command import Command

# heading in the help: name: (module:attribute, summary)
STAGES = {
    "Prepare the data": {
        "corpus": ("pretrain.corpora.command:COMMAND", "Build a clean corpus without duplicates from crawls, on Ray"),
        "tokenizer train": ("tokenizer.train:COMMAND", "Train a SentencePiece vocabulary on a corpus"),
        "select": ("pretrain.gaps.command:COMMAND", "Print the gap sentences of each document"),
        "shard": ("pretrain.sharding.command:COMMAND", "Tokenize and score a corpus into webdataset shards, on Ray"),
        "inspect": ("pretrain.shards.inspect:COMMAND", "Show the statistics of shards, and examples with their gaps"),
        "verify": ("pretrain.sharding.verify:COMMAND", "Check shards against their manifest"),
        "examples": ("finetune.data.command:COMMAND", "Print the splits of a data set as JSON Lines"),
        "docstrings": ("gapsum.docstrings:COMMAND", "Write a small corpus and data set from the libraries' docstrings"),
    },
    "Train": {
        "pretrain": ("pretrain.training.command:COMMAND", "Pretrain PEGASUS on shards"),
        "finetune": ("finetune.training.command:COMMAND", "Fine-tune on labelled examples, and score the test split"),
        "calibrate": (
            "finetune.calibration.command:COMMAND",
            "Teach a fine-tuned model to rank its summaries (BRIO)",
        ),
        "sweep": ("finetune.sweeps.command:COMMAND", "Fine-tune over data sets, numbers of examples, seeds and models"),
    },
    "Summarize and evaluate": {
        "summarize": ("finetune.summarizing.batch.command:COMMAND", "Summarize documents with a model"),
        "baseline": (
            "finetune.evaluation.baseline:COMMAND",
            "Summarize by the first sentences (lead) or the best ones (oracle)",
        ),
        "evaluate": ("finetune.evaluation.command:COMMAND", "Score predictions with ROUGE, and analyse them"),
        "factcheck": ("finetune.evaluation.factcheck:COMMAND", "Check summaries against their documents"),
        "report": ("finetune.reports.command:COMMAND", "Write one HTML page about runs or a sweep"),
        "human export": ("finetune.evaluation.human.export:COMMAND", "Write blinded sheets for human raters"),
        "human score": ("finetune.evaluation.human.score:COMMAND", "Read the filled sheets, and compute the results"),
    },
    "Ship a model": {
        "export": (
            "finetune.summarizing.export:COMMAND",
            "Convert a model for CTranslate2, which is faster and smaller",
        ),
        "serve": ("finetune.summarizing.serving.command:COMMAND", "Answer requests for summaries over HTTP"),
    },
    "Plan and run, here or on a cluster": {
        "doctor": ("gapsum.doctor.command:COMMAND", "Check that machines are ready to train, and measure their speed"),
        "plan": ("cluster.planning.command:COMMAND", "Estimate the memory, storage and hours of a command or recipe"),
        "recipes": ("cluster.recipes.command:RECIPES", "List the shipped recipes, or print one"),
        "run": ("cluster.recipes.command:COMMAND", "Run a recipe's stages here, on Slurm or on Ray"),
        "submit slurm": ("cluster.slurm.executor:COMMAND", "Queue a command on Slurm"),
        "submit ray": ("cluster.ray_jobs.executor:COMMAND", "Submit a command to a Ray cluster"),
        "status": (
            "cluster.jobs.status:COMMAND",
            "Show step, loss, speed, time left and restarts of the work in a folder",
        ),
        "logs": ("cluster.jobs.control:LOGS", "Print what the work in a folder has reported"),
        "cancel": ("cluster.jobs.control:CANCEL", "Have the work in a folder save and stop"),
    },
}
COMMANDS = {name: entry for stage in STAGES.values() for name, entry in stage.items()}


def command_name(arguments: Sequence[str]) -> str | None:
    """The name, of one or two words, with which a command line starts."""
    return next((name for name in (" ".join(arguments[:2]), *arguments[:1]) if name in COMMANDS), None)


def load(name: str) -> "Command[Any]":
    """Import the command of that name."""
    return pkgutil.resolve_name(COMMANDS[name][0])


def parse(arguments: Sequence[str]) -> tuple["Command[Any]", Any]:
    """The command that a command line names, and its checked settings."""
    import difflib

    from gapsum.commands.command import parse_settings

    name = command_name(arguments)
    if name is None:
        word = arguments[0] if arguments else ""
        close = _family(word) or difflib.get_close_matches(word, COMMANDS, 1)
        remedy = f"Did you mean `gapsum {'` or `gapsum '.join(close)}`?" if close else "See `gapsum --help`."
        raise GapsumError(f"There is no command '{word}'. {remedy}")
    command = load(name)
    flags = arguments[len(name.split()) :]
    return command, parse_settings(command.settings, flags, f"gapsum {name}", COMMANDS[name][1], command.stored)


def overview(word: str = "") -> str:
    """The help that lists the commands by stage, or only those that start with `word`, if there are any."""
    family = _family(word)
    groups = {"Commands": family} if family else {heading: list(stage) for heading, stage in STAGES.items()}
    program = f"gapsum {word} COMMAND" if family else "gapsum COMMAND"
    lines = [f"usage: {program} [options]"]
    for heading, names in groups.items():
        lines += ["", f"{heading}:", *(f"  {name:<18}{COMMANDS[name][1]}" for name in names)]
    return "\n".join([*lines, "", f"`{program} --help` lists a command's options."])


def _family(word: str) -> list[str]:
    return [name for name in COMMANDS if name.split()[0] == word]
