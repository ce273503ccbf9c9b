"""Packs and unpacks a release's folders, and reads from them what the tests compare."""

import csv
import gzip
import hashlib
import json
import re
import shutil
import socket
import sys
from pathlib import Path

from tiny import losses

from finetune import Summarizer
from finetune.data.dataset import InputSettings, load_dataset
from pretrain import ShardFolder

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/expected.json"))
# No format has a checksum of a file of these kinds that holds a path.
_TEXT = (".json", ".jsonl", ".log", ".sbatch", ".csv", ".md", ".html")
_WORTH_SHARING = 4000


def _places(root):
    return {b"@ROOT@": bytes(root), b"@PYTHON@": sys.executable.encode()}


def files_in(folder):
    return {path.relative_to(folder).as_posix(): path for path in sorted(folder.rglob("*")) if path.is_file()}


def pack(root, release):
    """Most folders hold a copy of the tokenizer, so a file that repeats is stored once."""
    first, copies = {}, {}
    for name, path in files_in(root).items():
        name, data = name.replace(f".{socket.gethostname()}.", ".host."), path.read_bytes()
        if name.endswith(_TEXT):
            for placeholder, place in _places(root).items():
                data = data.replace(place, placeholder)
        if left := re.search(b"|".join(re.escape(bytes(p)) + b"/" for p in (root.parent, Path(sys.prefix))), data):
            raise ValueError(f"{name} still holds the path {left[0]}")
        if len(data) > _WORTH_SHARING and first.setdefault(data, name) != name:
            copies[name] = first[data]
        else:
            (release / "folders" / name).parent.mkdir(parents=True, exist_ok=True)
            (release / "folders" / name).write_bytes(data)
    (release / "copies.json").write_text(json.dumps(copies, indent=1) + "\n")


def unpack(release, root):
    shutil.copytree(release / "folders", root, dirs_exist_ok=True)
    for name, original in json.loads((release / "copies.json").read_text()).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(root / original, root / name)
    for name, path in files_in(root).items():
        if name.endswith(_TEXT):
            for placeholder, place in _places(root).items():
                if placeholder in (data := path.read_bytes()):
                    path.write_bytes(data.replace(placeholder, place))


def stand_ins(folder, **bodies):
    """Slurm's tools as lines of bash, for a job 7 on one node. Returns the PATH's first entry."""
    srun = 'while [[ $1 == -* ]]; do shift; done; SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1 exec "$@"'
    scontrol = 'echo "$*" >>"$0.calls"; echo JobState=RUNNING'
    folder.mkdir(exist_ok=True)
    usual = {"sbatch": "echo 7", "squeue": "", "scancel": "", "scontrol": scontrol, "srun": srun}
    for name, body in (usual | bodies).items():
        (folder / name).write_text(f"#!/bin/bash\n{body}\n")
        (folder / name).chmod(0o755)
    return str(folder)


def offline_wandb(folder):
    """The variables under which W&B contacts nobody and writes only to `folder`."""
    folder.mkdir()
    folders = dict.fromkeys(("WANDB_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"), str(folder))
    return folders | {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}


def queued_script(run):
    (script,) = Path(run).glob(".jobs/*/*.sbatch")
    return script


def examples_digest(folder):
    shards, digest = ShardFolder(folder), hashlib.sha256()
    for split in ("train", "validation"):
        for example in shards.read(split, 0, shards.count(split)):
            scores = {name: values.tolist() for name, values in sorted(example.priorities.items())}
            row = [split, example.tokens.tolist(), example.sentence_lengths.tolist(), scores]
            digest.update(json.dumps(row).encode())
    return digest.hexdigest()


def corpus_texts(folder):
    lines = b"".join(gzip.decompress(path.read_bytes()) for path in sorted(Path(folder).glob("*.jsonl.gz")))
    return [json.loads(line)["text"] for line in lines.splitlines()]


def summaries(model):
    lines = Path("mail/test.jsonl").read_text().splitlines()
    return Summarizer(model)([json.loads(line)["document"] for line in lines])


def rows(file):
    return [json.loads(line) for line in Path(file).read_text().splitlines()]


def predictions(run):
    return [row["prediction"] for row in rows(Path(run, "eval/test/predictions.jsonl"))]


def folds(run):
    """The losses and the test's summaries, of each fold and of the run on all rows."""
    parts = ("folds/1", "folds/2", ".")
    return {it: {"losses": losses(Path(run, it)), "predictions": predictions(Path(run, it))} for it in parts}


def candidates(run):
    return {name: json.loads(path.read_text()) for name, path in files_in(Path(run, "candidates")).items()}


def guard_state(run):
    (checkpoint,) = Path(run).glob("checkpoints/*/checkpoint.json")
    return json.loads(checkpoint.read_text())["state"]["guard"]


def dataset(name):
    return load_dataset(name, InputSettings())


def dataset_contents(name):
    loaded = dataset(name)
    splits = {split: [[it.id, it.document, *it.references] for it in rows] for split, rows in loaded.splits.items()}
    return {"fingerprint": loaded.fingerprint, "splits": splits}


def sweep_cells(folder):
    with open(Path(folder, "results.csv"), newline="") as file:
        rows = list(csv.DictReader(file))
    return {row["run"]: {"rouge1": float(row["rouge1"]), "losses": losses(Path(folder, row["run"]))} for row in rows}
