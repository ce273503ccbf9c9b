"""Pins a release: has it write small folders of every stored format, and notes what it makes of them.

    PYTHONPATH=CHECKOUT:CHECKOUT/tests/support .venv/bin/python tests/compat/pin.py tests/compat/VERSION-COMMIT

CHECKOUT is an untouched copy of the release. A release's folder is never edited afterwards.
"""

import csv
import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import interface
import pinned
from commands import GAPSUM, gapsum
from encoders import save_encoder
from prose import documents, write_corpus, write_jsonl
from tiny import losses

from pretrain import ShardFolder
from tokenizer import Tokenizer

# Without dropout, the losses depend neither on the number of ranks nor on torch's generator.
TRAINING = "--dropout 0 --batch-size 4 --log-every 1 --keep-checkpoints 1 --input-tokens 48"
PEGASUS = f"{TRAINING} --target-tokens 12"
SIZE = "--layers 1 --hidden 8 --feed-forward 12 --heads 2"
BERTSUM = f"mail {TRAINING} --init encoder --preset tiny --patience 0 --best-checkpoints 1"
# By the folder that each writes.
COMMANDS = {
    "tokenizer": "tokenizer train prose.jsonl --vocab-size 1000",
    "corpus": "corpus repeats.jsonl --language any --min-words 12 --workers 1",
    "shards": "shard prose.jsonl --tokenizer tokenizer --window 48 --tar-text-mb 0.012 --workers 1",
    "pretrained": f"pretrain shards {PEGASUS} {SIZE} --steps 24 --processes 2",
    "tuned": f"finetune mail --init pretrained {PEGASUS} --steps 200 --learning-rate 0.05 --patience 0 --beams 2",
    "extractor": f"finetune {BERTSUM} --system bertsum-ext --steps 8 --sentences 1 --sentence-layers 1",
    "abstractor": f"finetune {BERTSUM} --system bertsum-abs --steps 150 --learning-rate 0.003 "
    "--decoder-learning-rate 0.02 --target-tokens 8 --beams 2 --keep-weights model",
    "sweep": f"sweep mail --init tuned {PEGASUS} --steps 16 --examples 4 --seeds 0,1,2 --patience 0 --beams 2",
    "recipe": "run recipe.toml",
    "study": "human export tuned extractor --documents 4 --raters 2",
    "queued": f"pretrain shards --init pretrained {PEGASUS} --steps 3",
}
RECIPE = f"""format_version = 1

[variables]
steps = 16

[[stage]]
name = "first"
command = "pretrain shards --init pretrained --out {{out}}/first {PEGASUS} --steps 2"

[[stage]]
name = "second"
command = "pretrain shards --init {{out}}/first --out {{out}}/second {PEGASUS} --steps {{steps}}"
after = ["first"]
"""


def write_inputs():
    write_corpus(Path("prose.jsonl"), 300, most_sentences=3)
    write_jsonl(Path("repeats.jsonl"), ({"text": text} for text in documents(8, 1, 3) + documents(3, 1, 3)))
    Path("mail").mkdir()
    # The splits overlap, since models this small write telling summaries only of what they know by heart.
    rows = [{"document": text, "summary": " ".join(text.split()[:4])} for text in documents(8, 0, 3)]
    for split, count in {"train": 8, "validation": 4, "test": 5}.items():
        write_jsonl(Path(f"mail/{split}.jsonl"), rows[:count])
    Path("recipe.toml").write_text(RECIPE)
    save_encoder(Path("encoder"), hidden_size=8, initializer_range=0.3)


def interrupted(name, when, interrupt, code):
    with subprocess.Popen([*GAPSUM, *COMMANDS[name].split(), f"--out=half-{name}"]) as job:
        while not when():
            assert job.poll() is None, f"{name} ended too soon"
            time.sleep(0.002)
        interrupt(job)
    assert job.returncode == code, name


def stop(name, run):
    """By a signal, a few steps into `run`."""
    log = Path(run, "metrics.jsonl")
    interrupted(name, lambda: log.exists() and log.read_text().count('"loss"') >= 4, subprocess.Popen.terminate, 75)


def obstruct(name, begun, file):
    """These jobs are too short to aim a signal at, so a folder stands where one of their files belongs."""
    obstacle = Path(f"half-{name}", file)
    interrupted(name, Path(f"half-{name}", begun).exists, lambda job: obstacle.mkdir(), 2)
    obstacle.rmdir()
    for note in obstacle.parent.rglob("refused*"):  # A killed job leaves none.
        note.unlink()


def fill_sheets():
    """The ratings are synthetic."""
    rng = random.Random(0)
    for sheet in sorted(Path("study/sheets").glob("*.csv")):
        with open(sheet, encoding="utf-8-sig", newline="") as file:
            rows = [row | {"rating": rng.randint(1, 5)} for row in csv.DictReader(file)]
        with open(sheet, "w", encoding="utf-8-sig", newline="") as file:
            writer = csv.DictWriter(file, list(rows[0]))
            writer.writeheader()
            writer.writerows(rows)


def queue(tools):
    """Its first start fails, so that the job waits with a record of one restart."""
    env = {"PATH": f"{pinned.stand_ins(tools, srun='exit 1')}:{os.environ['PATH']}", "XDG_CONFIG_HOME": str(tools)}
    gapsum("submit", "slurm", "--max-restarts=1", "--", *COMMANDS["queued"].split(), "--out=queued", env=env)
    subprocess.run(["bash", pinned.queued_script("queued")], env=os.environ | env | {"SLURM_JOB_ID": "7"})


def pin(release, root):
    write_inputs()
    for name, command in COMMANDS.items():
        gapsum(*command.split(), f"--out={name}")
    fill_sheets()
    tokenizer, shards, text = Tokenizer.load("tokenizer"), ShardFolder("shards"), documents(1, 5)[0]
    expected = {
        "commands": COMMANDS,
        "tokenizer": {"fingerprint": tokenizer.fingerprint, "text": text, "ids": tokenizer.encode(text)},
        "shards": {"fingerprint": shards.fingerprint, "examples": pinned.examples_digest("shards")},
        "attributes": {"Tokenizer": interface.attributes(tokenizer), "ShardFolder": interface.attributes(shards)},
        "corpus": pinned.corpus_texts("corpus"),
        "losses": {run: losses(Path(run)) for run in ("pretrained", "recipe/second", "queued")},
        "summaries": {model: pinned.summaries(model) for model in ("tuned", "extractor", "abstractor")},
        "sweep": pinned.sweep_cells("sweep"),
        "study": json.loads(gapsum("human", "score", "study", "--json").stdout),
        "extended": {},
    }
    for name in ("sweep", "recipe", "queued"):
        shutil.rmtree(name)
    obstruct("corpus", ".job.json", next(Path("corpus").glob("*.jsonl.gz")).name)
    obstruct("shards", "job/job.json", "train-00000-00001.tar")
    stop("pretrained", "half-pretrained")
    stop("sweep", f"half-sweep/{sorted(expected['sweep'])[1]}")
    stop("recipe", "half-recipe/second")
    queue(root.parent / "tools")
    pinned.pack(root, release)

    for run in ("tuned", "extractor"):
        done = len(losses(Path(run)))
        gapsum(*COMMANDS[run].split(), f"--out={run}", f"--steps={done + 4}")
        expected["extended"][run] = {"steps": done + 4, "losses": losses(Path(run))[done:]}
    described = {
        "commands": {command: interface.command_line(command) for command in interface.commands()},
        "python": {name: interface.python_object(name) for name in interface.public_names()},
    }
    for name, contents in {"expected": expected, "interface": described}.items():
        (release / f"{name}.json").write_text(json.dumps(contents, indent=1) + "\n")


if __name__ == "__main__":
    (release := Path(sys.argv[1]).absolute()).mkdir()
    print(f"Pinning the code in {Path(sys.modules['gapsum'].__file__).parents[1]}")
    with tempfile.TemporaryDirectory() as folder:
        (root := Path(folder).resolve() / "root").mkdir()
        os.chdir(root)
        os.environ["GAPSUM_CACHE"] = f"{folder}/cache"
        pin(release, root)
