"""The `gapsum` command. A command's module is imported only when it is called."""

import importlib
import os
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from gapsum.runtime.errors import AlreadyReportedError, GapsumError

if TYPE_CHECKING:
    from gapsum.commands.command import Command

__all__ = ["main"]

# name: (module:attribute, summary)
_COMMANDS = {
    "corpus": ("pretrain.corpora.command:COMMAND", "Build a clean corpus without duplicates from crawls, on Ray"),
    "tokenizer train": ("tokenizer.train:COMMAND", "Train a SentencePiece vocabulary on a corpus"),
    "select": ("pretrain.gaps.command:COMMAND", "Print the gap sentences of each document"),
    "shard": ("pretrain.sharding.command:COMMAND", "Tokenize and score a corpus into webdataset shards, on Ray"),
    "inspect": ("pretrain.shards.inspect:COMMAND", "Show the statistics of shards, and examples with their gaps"),
    "verify": ("pretrain.sharding.verify:COMMAND", "Check shards against their manifest"),
    "pretrain": ("pretrain.training.command:COMMAND", "Pretrain PEGASUS on shards"),
    "finetune": ("finetune.training.command:COMMAND", "Fine-tune on labelled examples, and score the test split"),
    "examples": ("finetune.data.command:COMMAND", "Print the splits of a data set as JSON Lines"),
    "summarize": ("finetune.inference.command:COMMAND", "Summarize documents with a model"),
    "baseline": (
        "finetune.evaluation.baseline:COMMAND",
        "Summarize by the first sentences (lead) or the best ones (oracle)",
    ),
    "evaluate": ("finetune.evaluation.command:COMMAND", "Score predictions with ROUGE, and analyse them"),
    "sweep": ("finetune.sweeps.command:COMMAND", "Fine-tune over data sets, numbers of examples, seeds and models"),
    "report": ("finetune.reports.command:COMMAND", "Write one HTML page about runs or a sweep"),
    "human export": ("finetune.evaluation.human.export:COMMAND", "Write blinded sheets for human raters"),
    "human score": ("finetune.evaluation.human.score:COMMAND", "Read the filled sheets, and compute the results"),
    "run": ("cluster.recipes.command:COMMAND", "Run a recipe's stages here, on Slurm or on Ray"),
    "recipes": ("cluster.recipes.command:RECIPES", "List the shipped recipes, or print one"),
    "submit slurm": ("cluster.slurm.executor:COMMAND", "Queue a command on Slurm"),
    "submit ray": ("cluster.ray_jobs.executor:COMMAND", "Submit a command to a Ray cluster"),
    "status": ("cluster.jobs.status:COMMAND", "Show step, loss, speed, time left and restarts of the work in a folder"),
    "logs": ("cluster.jobs.control:LOGS", "Print what the work in a folder has reported"),
    "cancel": ("cluster.jobs.control:CANCEL", "Have the work in a folder save and stop"),
    "plan": ("cluster.planning.command:COMMAND", "Estimate the memory, storage and hours of a command or recipe"),
    "doctor": ("gapsum.doctor.command:COMMAND", "Check that machines are ready to train, and measure their speed"),
    "docstrings": ("gapsum.docstrings:COMMAND", "Write a small corpus and data set from the libraries' docstrings"),
}


def main(arguments: Sequence[str] | None = None) -> int:
    """Run one command line and return its exit code."""
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    try:
        if not arguments or (arguments[-1] in ("-h", "--help") and _command_name(arguments) is None):
            print(_overview())
        elif arguments == ["--version"]:
            from importlib.metadata import version

            print(f"gapsum {version('gapsum')}")
        else:
            command, settings = _parse(arguments)
            command.run(settings)
        sys.stdout.flush()
    except AlreadyReportedError as error:
        return error.exit_code
    except GapsumError as error:
        print(f"gapsum: {error}", file=sys.stderr)
        return error.exit_code
    except BrokenPipeError:
        # The reader has gone, as with `| head`. Python would complain once more when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except OSError as error:
        print(f"gapsum: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("gapsum: interrupted. The same command continues the work.", file=sys.stderr)
        return 130
    return 0


def _command_name(arguments: Sequence[str]) -> str | None:
    return next((name for name in (" ".join(arguments[:2]), *arguments[:1]) if name in _COMMANDS), None)


def _parse(arguments: Sequence[str]) -> tuple["Command[Any]", Any]:
    import difflib

    from gapsum.commands.command import parse_settings

    name = _command_name(arguments)
    if name is None:
        word = arguments[0] if arguments else ""
        close = [name for name in _COMMANDS if name.split()[0] == word] or difflib.get_close_matches(word, _COMMANDS, 1)
        remedy = f"Did you mean `gapsum {'` or `gapsum '.join(close)}`?" if close else "See `gapsum --help`."
        raise GapsumError(f"There is no command '{word}'. {remedy}")
    location, summary = _COMMANDS[name]
    module, attribute = location.split(":")
    command = getattr(importlib.import_module(module), attribute)
    return command, parse_settings(command.settings, arguments[len(name.split()) :], f"gapsum {name}", summary)


def _overview() -> str:
    rows = "\n".join(f"  {name:<18}{summary}" for name, (_, summary) in _COMMANDS.items())
    return f"usage: gapsum COMMAND [options]\n\n{rows}\n\n`gapsum COMMAND --help` lists a command's options."
