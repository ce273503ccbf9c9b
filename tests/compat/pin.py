"""Pins a release: has it write small folders of every stored format, and notes what it makes of them.

    PYTHONPATH=CHECKOUT:CHECKOUT/tests/support .venv/bin/python tests/compat/pin.py tests/compat/VERSION-COMMIT

CHECKOUT is an untouched copy of the release. A release's folder is never edited afterwards.
"""

import csv
import http.server
import json
import os
import random
import shlex
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import interface
import pinned
from commands import GAPSUM, gapsum
from encoders import save_encoder
from prose import documents, write_corpus, write_jsonl
from tiny import losses

from cluster.ray_jobs.folder import JobFolder
from cluster.ray_jobs.schedule import StageScheduler
from gapsum.io import formats
from pretrain import ShardFolder
from tokenizer import Tokenizer

# Without dropout, the losses depend neither on the number of ranks nor on torch's generator.
TRAINING = "--dropout 0 --batch-size 4 --log-every 1 --keep-checkpoints 1 --input-tokens 48"
PEGASUS = f"{TRAINING} --target-tokens 12"
SIZE = "--layers 1 --hidden 8 --feed-forward 12 --heads 2"
BERTSUM = f"mail {TRAINING} --init encoder --preset tiny --patience 0 --best-checkpoints 1"
FURTHER = f"--init tuned {PEGASUS} --patience 0 --beams 2"
# By the folder or file that each writes.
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
    "modern": f"pretrain shards --preset modern-tiny {PEGASUS} {SIZE} --steps 24 --processes 2",
    "tracked": f"pretrain shards --init pretrained {PEGASUS} --steps 2 --tracker wandb",
    "lora": f"finetune swapped {FURTHER} --lora 2 --steps 100 --learning-rate 0.03",
    "folded": f"finetune mail {FURTHER} --folds 2 --steps 16",
    "tested": f"finetune mail {FURTHER} --steps 2",
    # One step needs the candidates of half the documents, so that more steps both read and write some.
    "calibrated": f"calibrate mail {FURTHER} --candidates 4 --diversity 5 --steps 1 --learning-rate 0.002",
    "export": "export tuned",
    "adapted": "tokenizer adapt tuned repeats.jsonl --method trim",
    "summaries.jsonl": "summarize tuned inbox.jsonl",
    "doctor.json": "doctor --steps 1",
}
# The tests never give this line. They continue its run from the settings that it has stored.
STORED = f"pretrain shards --init pretrained {PEGASUS} --steps 24 --without cudnn-attention"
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
    Path("swapped").mkdir()
    # The splits overlap, since models this small write telling summaries only of what they know by heart.
    rows = [{"document": text, "summary": " ".join(text.split()[:4])} for text in documents(8, 0, 3)]
    # The adapter learns other summaries than its base knows, so that they show whether it is applied.
    swapped = [row | {"summary": other["summary"]} for row, other in zip(rows, reversed(rows), strict=True)]
    for split, count in {"train": 8, "validation": 4, "test": 5}.items():
        write_jsonl(Path(f"mail/{split}.jsonl"), rows[:count])
        write_jsonl(Path(f"swapped/{split}.jsonl"), swapped[:count])
    # `summarize` stores 64 rows at a time.
    write_jsonl(Path("inbox.jsonl"), ({"document": row["document"]} for row in rows * 24))
    Path("recipe.toml").write_text(RECIPE)
    save_encoder(Path("encoder"), hidden_size=8, initializer_range=0.3)


def interrupted(name, when, interrupt, code):
    line = (COMMANDS | {"stored": STORED})[name]
    with subprocess.Popen([*GAPSUM, *line.split(), f"--out=half-{name}"]) as job:
        while not when():
            assert job.poll() is None, f"{name} ended too soon"
            time.sleep(0.002)
        interrupt(job)
    assert job.returncode == code, name


def stop(name, run, step=4):
    """By a signal, soon after this step of `run`."""
    log = Path(run, "metrics.jsonl")
    interrupted(name, lambda: log.exists() and log.read_text().count('"loss"') >= step, subprocess.Popen.terminate, 75)


def stop_summaries():
    """By a signal, once the job has noted its first rows."""
    record = Path("half-summaries.jsonl.job/file-job.json")

    def has_rows():
        return record.exists() and json.loads(record.read_text())["rows"]

    interrupted("summaries.jsonl", has_rows, subprocess.Popen.terminate, 75)
    assert len(pinned.rows("half-summaries.jsonl")) < len(pinned.rows("summaries.jsonl"))


def obstruct(name, begun, file):
    """These jobs are too short to aim a signal at, so a folder stands where one of their files belongs."""
    obstacle = Path(f"half-{name}", file)
    interrupted(name, Path(f"half-{name}", begun).exists, lambda job: obstacle.mkdir(parents=True), 2)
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


class Dashboard(http.server.BaseHTTPRequestHandler):
    """Stands in for Ray's. The job that it takes is cancelled before its stage begins, and so needs no cluster."""

    def do_GET(self):
        self.send_error(404)

    def do_POST(self):
        job = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        folder = JobFolder(shlex.split(job["entrypoint"])[-1])
        folder.ask_to_cancel([0])
        StageScheduler(folder, folder.plan(), cluster=None).advance()
        self.send_response(200)
        self.end_headers()
        self.wfile.write(b"{}")


def submit_to_ray(tools):
    with http.server.HTTPServer(("127.0.0.1", 0), Dashboard) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address = f"--address=http://127.0.0.1:{server.server_port}"
        env = {"XDG_CONFIG_HOME": str(tools), "RAY_AUTH_MODE": "disabled"}
        gapsum("submit", "ray", address, "--", *COMMANDS["queued"].split(), "--out=on-ray", env=env)
        server.shutdown()


def require_every_format(root):
    """A recipe is the one format that does not name itself."""
    stored = b"".join(path.read_bytes() for path in root.rglob("*.json"))
    names = {it.name for it in vars(formats).values() if isinstance(it, formats.Format)} - {formats.RECIPE.name}
    if missing := sorted(name for name in names if f'"{name}"'.encode() not in stored):
        raise ValueError(f"No folder is in the format {', '.join(missing)}")


def pin(release, root):
    write_inputs()
    for name, command in COMMANDS.items():
        gapsum(*command.split(), f"--out={name}")
    gapsum(*STORED.split(), "--out=stored")
    fill_sheets()
    shutil.copytree(pinned.dataset("mail").folder, "cached-mail")
    doctor = Path("doctor.json")
    doctor.write_text(doctor.read_text().replace(f'"host": "{socket.gethostname()}"', '"host": "host"'))
    runs = ("pretrained", "recipe/second", "queued", "modern", "stored", "lora")
    models = ("tuned", "extractor", "abstractor", "lora/model", "lora/adapter", "folded", "calibrated", "export")
    tokenizer, shards, text = Tokenizer.load("tokenizer"), ShardFolder("shards"), documents(1, 5)[0]
    expected = {
        "commands": COMMANDS,
        "tokenizer": {"fingerprint": tokenizer.fingerprint, "text": text, "ids": tokenizer.encode(text)},
        "shards": {"fingerprint": shards.fingerprint, "examples": pinned.examples_digest("shards")},
        "attributes": {"Tokenizer": interface.attributes(tokenizer), "ShardFolder": interface.attributes(shards)},
        "corpus": pinned.corpus_texts("corpus"),
        "losses": {run: losses(Path(run)) for run in runs},
        "summaries": {model: pinned.summaries(model) for model in models},
        "sweep": pinned.sweep_cells("sweep"),
        "study": json.loads(gapsum("human", "score", "study", "--json").stdout),
        "guard": pinned.guard_state("modern"),
        "folds": pinned.folds("folded"),
        "tested": pinned.predictions("tested"),
        "dataset": pinned.dataset_contents("mail"),
        "extended": {},
    }
    for name in ("sweep", "recipe", "queued", "stored", "tested"):
        shutil.rmtree(name)
    obstruct("corpus", ".job.json", next(Path("corpus").glob("*.jsonl.gz")).name)
    obstruct("shards", "job/job.json", "train-00000-00001.tar")
    stop("pretrained", "half-pretrained")
    stop("sweep", f"half-sweep/{sorted(expected['sweep'])[1]}")
    stop("recipe", "half-recipe/second")
    stop("modern", "half-modern")
    stop("stored", "half-stored")
    stop("lora", "half-lora", 85)  # At its high rate, many more steps would magnify another machine's rounding.
    stop("folded", "half-folded/folds/2")
    obstruct("tested", "config.json", "eval/test/predictions.jsonl")
    stop_summaries()
    queue(root.parent / "tools")
    submit_to_ray(root.parent / "tools")
    require_every_format(root)
    pinned.pack(root, release)

    # The calibration comes first, since it needs `tuned` as it was.
    for run in ("calibrated", "tuned", "extractor"):
        done = len(losses(Path(run)))
        gapsum(*COMMANDS[run].split(), f"--out={run}", f"--steps={done + 4}")
        expected["extended"][run] = {"steps": done + 4, "losses": losses(Path(run))[done:]}
    expected["candidates"] = pinned.candidates("calibrated")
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
        os.environ.update(pinned.offline_wandb(Path(folder, "wandb")))
        pin(release, root)
