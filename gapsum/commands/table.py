"""Lists all commands. A command's module is named by a string, and imported only when it is called."""

import pkgutil
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from gapsum.runtime.errors import GapsumError

if TYPE_CHECKING:
    from gapsum.commands.command import Command

# Under each heading of `gapsum --help`, each command's name has its "module:attribute" and its summary.
COMMAND_GROUPS = {
    "Prepare the data": {
        "corpus": ("pretrain.corpora.command:COMMAND", "Build a clean corpus without duplicates from crawls, on Ray"),
        "tokenizer train": ("tokenizer.train:COMMAND", "Train a SentencePiece vocabulary on a corpus"),
        "tokenizer adapt": ("tokenizer.adapting.command:COMMAND", "Give a trained model a vocabulary for your corpus"),
        "tokenizer compare": ("tokenizer.compare:COMMAND", "Measure tokenizers on a corpus, and what each would cost"),
        "select": ("pretrain.gaps.command:COMMAND", "Print the sentences that pretraining would mask (gap sentences)"),
        "shard": ("pretrain.sharding.command:COMMAND", "Tokenize and score a corpus into webdataset shards, on Ray"),
        "inspect": ("pretrain.shards.inspect:COMMAND", "Show the statistics of shards, and examples with their gaps"),
        "verify": ("pretrain.sharding.verify:COMMAND", "Check shards against their manifest"),
        "examples": ("finetune.data.command:COMMAND", "Print the splits of a data set as JSON Lines"),
        "docstrings": (
            "gapsum.docstrings:COMMAND",
            "Write a small corpus and data set from Python docstrings, for a trial",
        ),
    },
    "Train": {
        "pretrain": (
            "pretrain.training.command:COMMAND",
            "Pretrain a model on shards, to write masked sentences (PEGASUS)",
        ),
        "finetune": ("finetune.training.command:COMMAND", "Fine-tune on labelled examples, and score the test split"),
        "calibrate": (
            "finetune.training.command:CALIBRATE",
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
            "Write a model or a checkpoint for transformers, or for CTranslate2",
        ),
        "serve": ("finetune.summarizing.serving.command:COMMAND", "Answer requests for summaries over HTTP"),
    },
    "Plan and run, here or on a cluster": {
        "doctor": ("gapsum.doctor.command:COMMAND", "Check that machines are ready to train, and measure their speed"),
        "plan": ("cluster.planning.command:COMMAND", "Estimate what a command or recipe costs, or fit one to a budget"),
        "recipes": ("cluster.recipes.command:RECIPES", "List the shipped recipes, or print one"),
        "run": ("cluster.recipes.command:COMMAND", "Run a recipe's stages here, on Slurm or on Ray"),
        "submit slurm": ("cluster.slurm.executor:COMMAND", "Queue a command on Slurm"),
        "submit ray": ("cluster.ray_jobs.executor:COMMAND", "Submit a command to a Ray cluster"),
        "status": (
            "cluster.jobs.status:COMMAND",
            "Show step, loss, speed, time left and restarts of the job in a folder",
        ),
        "logs": ("cluster.jobs.logs:COMMAND", "Print the log of the job in a folder"),
        "cancel": ("cluster.jobs.cancel:COMMAND", "Ask the job in a folder to save and stop"),
    },
}
COMMANDS = {name: entry for group in COMMAND_GROUPS.values() for name, entry in group.items()}
# `gapsum status` asks these commands in turn for the `progress` in a folder, until one finds its own files there.
# `pretrain` answers for every kind of training run.
COMMANDS_WITH_PROGRESS = ("pretrain", "shard", "corpus", "tokenizer train", "tokenizer adapt", "summarize", "export")

_WHERE_TO_START = """\
gapsum trains and runs summarization models. There are three ways to start.

To see the whole chain on a laptop, in a few minutes and with no download, run the quickstart.
    gapsum run quickstart --out runs/quickstart
To fine-tune a model on your own file of documents and summaries, name the file and the model.
    gapsum finetune pairs.csv --init facebook/bart-large-cnn --preset few-shot --out runs/mine
To pretrain a new model, train a tokenizer on your text, shard the text, and train on the shards.
    gapsum tokenizer train text.jsonl --out tokenizer
    gapsum shard text.jsonl --tokenizer tokenizer --out shards
    gapsum pretrain shards --out runs/pretrained"""


def command_name(arguments: Sequence[str]) -> str | None:
    """Return the command's name, of one or two words, with which a command line starts. Return None if it has none."""
    for word_count in (2, 1):
        name = " ".join(arguments[:word_count])
        if name in COMMANDS:
            return name
    return None


def load(name: str) -> "Command[Any]":
    """Import and return the command of that name."""
    location, _ = COMMANDS[name]
    return pkgutil.resolve_name(location)


def parse(arguments: Sequence[str]) -> tuple["Command[Any]", Any]:
    """Return the command that a command line names, and its checked settings."""
    from gapsum.commands.command import parse_settings

    name = command_name(arguments)
    if name is None:
        raise _unknown_command_error(arguments[0] if arguments else "")
    command = load(name)
    _, summary = COMMANDS[name]
    after_name = arguments[len(name.split()) :]
    settings = parse_settings(command.settings, after_name, f"gapsum {name}", summary, command.stored, command.from_run)
    return command, settings


def _unknown_command_error(word: str) -> GapsumError:
    import difflib

    candidates = _commands_starting_with(word) or difflib.get_close_matches(word, COMMANDS, 1)
    if not candidates:
        return GapsumError(f"There is no command '{word}'. See `gapsum --help`.")
    suggestions = " or ".join(f"`gapsum {name}`" for name in candidates)
    return GapsumError(f"There is no command '{word}'. Did you mean {suggestions}?")


def help_overview(word: str = "") -> str:
    """Return the text of `gapsum --help`. If some commands start with `word`, as with `human`, list only those."""
    if subcommands := _commands_starting_with(word):
        program = f"gapsum {word} COMMAND"
        paragraphs = [f"usage: {program} [options]", _command_list("Commands", subcommands)]
    else:
        program = "gapsum COMMAND"
        paragraphs = [f"usage: {program} [options]", _WHERE_TO_START]
        paragraphs += [_command_list(heading, list(group)) for heading, group in COMMAND_GROUPS.items()]
    paragraphs.append(f"`{program} --help` lists a command's options.")
    return "\n\n".join(paragraphs)


def _command_list(heading: str, names: Sequence[str]) -> str:
    """Return a heading, and under it a line with the name and the summary of each command."""
    lines = [f"{heading}:"]
    for name in names:
        _, summary = COMMANDS[name]
        lines.append(f"  {name:<19}{summary}")
    return "\n".join(lines)


def _commands_starting_with(word: str) -> list[str]:
    return [name for name in COMMANDS if name.split()[0] == word]
