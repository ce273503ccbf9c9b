"""URLs with credentials, against a server that takes only the latest. The judge is a search of all that was written."""

import json
import traceback

import pytest
from labelled import rows
from shards import make_shards
from web_server import web_server

from cluster.ray_jobs.folder import JobFolder, JobPlan, RayStage
from gapsum import GapsumError
from gapsum.cli import main
from gapsum.records import read_documents
from gapsum.runtime.credentials import redact

SECRET = "SECRET"
TRAINING = ["--steps=1", "--batch-size=2", "--target-tokens=4", "--test-examples=1", "--validation-examples=1"]
LINK = "https://example.com/a?token=of-the-document"


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        (
            "https://b.s3.amazonaws.com/a.csv?versionId=3HL4kqtJlcpXroDTDmJ.rmSpXd3dIbrHY&X-Amz-Algorithm=AWS4-HMAC-SHA256"
            "&X-Amz-Credential=AKIA%2F2026&X-Amz-Date=20260101T000000Z&X-Amz-Expires=60&X-Amz-Signature=0a1b",
            "https://b.s3.amazonaws.com/a.csv?versionId=3HL4kqtJlcpXroDTDmJ.rmSpXd3dIbrHY",
        ),
        ("https://h/a?AWSAccessKeyId=AKIA&Signature=a/b%3D&x-amz-security-token=c&Expires=1", "https://h/a"),
        ("https://h/a?GoogleAccessId=me@p.iam&Expires=1&Signature=s", "https://h/a"),
        ("https://h/a?X-Goog-Date=1&X-Goog-Signature=s", "https://h/a"),
        ("https://h/a?sp=r&st=2026-01-01T00:00Z&se=2026&spr=https&sv=2022&sr=b&skoid=o&sig=a%2Bb", "https://h/a"),
        ("https://h/a?Policy=p&Signature=s&Key-Pair-Id=k", "https://h/a"),
        ("https://h/a?part=2&access_token=t&apiKey=k&api_key=k&jwt=j", "https://h/a?part=2"),
        ("https://h/get?key=news/train.csv&code=de&token=t", "https://h/get?key=news/train.csv&code=de"),
        ("https://u:p@ss@h:8/a@b", "https://h:8/a@b"),
        ("https://u:p/ss@h/a", "https://h/a"),
        ("https://ghp_token@h/a", "https://h/a"),
        ("xsum=zip://*.csv::sftp://u:p@h/a.zip", "xsum=zip://*.csv::sftp://h/a.zip"),
        *((same, same) for same in ("abfs://box@account/a", "hf://datasets/a/b@main/c", "s3://b/part-?/key=1/a")),
        *((same, same) for same in ("http://[::1]:80/a@b", "https://h:80/a?format=csv&gid=0&sp=1&author=me@h")),
    ],
)
def test_credentials_go_and_what_names_the_object_stays(url, expected):
    assert redact(url) == expected == redact(expected)
    assert redact(f"Cannot read {url}: no. Try '{url}'.") == f"Cannot read {expected}: no. Try '{expected}'."


def test_a_long_value_under_an_unknown_name_is_hidden_but_told_apart():
    first, second = (redact(f"https://h/a?t={number}{SECRET * 4}") for number in (1, 2))
    assert SECRET not in first and first != second and redact(first) == first


class Signer:
    """Gives the server's files URLs with a new signature, which ends the earlier one."""

    def __init__(self, server):
        self._server, self._count = server, 0
        answer = server.answer
        server.answer = lambda request, query: (
            answer(request, query) if query.get("X-Amz-Signature") == self._signature else (403, {}, b"")
        )

    @property
    def _signature(self):
        return f"a/{SECRET}{self._count}"

    def fresh(self, name="data.jsonl"):
        self._count += 1
        address = self._server.url.replace("://", f"://user:{SECRET}@")
        return f"{address}/{name}?X-Amz-Date={self._count}&X-Amz-Signature={self._signature}"


@pytest.fixture
def signer(tmp_path, monkeypatch, capfd):
    """Afterwards, no secret may be in the output or in a file that is not private."""
    monkeypatch.setenv("GAPSUM_CACHE", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    lines = [json.dumps(row) + "\n" for row in [{"document": LINK, "summary": "A link."}, *rows(19, 0)]]
    with web_server() as server:
        server.files["/data.jsonl"] = "".join(lines).encode()
        server.files["/bad.jsonl"] = "".join([*lines[:3], "{broken\n", *lines[3:5]]).encode()
        server.files["/corpus.jsonl"] = "".join([*lines * 10, "{broken\n"]).encode()
        server.files["/a.txt"] = b"One text."
        yield Signer(server)
    assert SECRET not in "".join(capfd.readouterr())
    assert not [path for path in tmp_path.rglob("*") if SECRET in path.name or holds_secret(path)]


def holds_secret(path):
    return path.is_file() and SECRET.encode() in path.read_bytes()


def put_back(path, url):
    """Make the file as it was when URLs were stored whole."""
    assert redact(url) in path.read_text()
    path.write_text(path.read_text().replace(redact(url), url))


def test_a_sweep_and_its_run_continue_and_wandb_gets_no_command_line(signer, pegasus, tmp_path, monkeypatch):
    variables = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    for name, value in (
        variables | {f"WANDB_{name}_DIR": str(tmp_path) for name in ("CACHE", "CONFIG", "DATA")}
    ).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr("gapsum.training.reporting.trackers._LAST_WAIT_SECONDS", 200)
    options = [f"--init={pegasus}", "--out=sweep", "--examples=4", "--seeds=0", "--keep-weights=all", *TRAINING]
    monkeypatch.setattr("sys.argv", ["gapsum", "sweep", url := signer.fresh()])
    assert main(["sweep", url, *options, "--tracker=wandb"]) == 0
    (config,) = tmp_path.glob("sweep/*/*/*/config.json")
    assert list(config.parent.glob("wandb/*/*.wandb")) and not any(map(holds_secret, tmp_path.rglob("*")))
    put_back(config, url)
    put_back(tmp_path / "sweep/sweep.json", url)
    assert main(["report", str(config.parent), "--out=old.html"]) == 0
    assert main(["sweep", signer.fresh(), *options, "--steps=2", "--dry-run"]) == 0
    assert main(["sweep", signer.fresh(), *options, "--steps=2"]) == 0
    assert list(tmp_path.glob("sweep/*/*/*/config.json")) == [config]
    assert json.loads(config.read_text())["finished_steps"] == 2


def test_summaries_continue_and_keep_their_documents_links(signer, pegasus, tmp_path):
    out = tmp_path / "out.jsonl"
    assert main(["summarize", str(pegasus), signer.fresh("bad.jsonl"), f"--out={out}"]) == 0
    whole = out.read_text().splitlines(keepends=True)
    assert (
        json.loads(whole[0])["document"] == LINK
        and "bad.jsonl" in (tmp_path / "out.jsonl.job/rejected.jsonl").read_text()
    )
    out.write_text("".join(whole[:2]))
    assert main(["summarize", str(pegasus), signer.fresh("bad.jsonl"), f"--out={out}"]) == 0
    assert out.read_text() == "".join(whole)

    named = tmp_path / "named.jsonl"  # Several text files give their rows their names as ids.
    (tmp_path / "local.txt").write_text("Another text.")
    url = signer.fresh("a.txt")
    assert main(["summarize", str(pegasus), url, "local.txt", f"--out={named}"]) == 0
    assert json.loads(named.read_text().splitlines()[0])["id"] == redact(url)
    put_back(named, url)
    assert main(["summarize", str(pegasus), signer.fresh("a.txt"), "local.txt", f"--out={named}"]) == 0
    named.unlink()


def test_shards_continue_but_not_from_another_object(signer, small_tokenizer, tmp_path):
    shards = make_shards(url := signer.fresh("corpus.jsonl"), small_tokenizer, tmp_path / "shards")
    assert not any(map(holds_secret, tmp_path.rglob("*")))
    put_back(tmp_path / "shards/job/job.json", url)
    for tar in tmp_path.glob("shards/*.tar"):
        tar.unlink()
    assert make_shards(signer.fresh("corpus.jsonl"), small_tokenizer, tmp_path / "shards").counts == shards.counts
    with pytest.raises(GapsumError, match="made from other input"):
        make_shards(signer.fresh("corpus.jsonl") + "&part=2", small_tokenizer, tmp_path / "shards")


def test_an_expired_signature_is_named_as_the_cause_and_is_in_no_traceback(signer):
    expired, _ = signer.fresh(), signer.fresh()
    with pytest.raises(GapsumError, match=r"data\.jsonl may not be read.*signature") as caught:
        list(read_documents(expired, None))
    assert SECRET not in "".join(traceback.format_exception(caught.value))
    assert main(["baseline", "lead", expired]) == 2


def test_a_submitted_job_has_its_url_in_a_private_file(signer, tmp_path, monkeypatch):
    (tmp_path / "bin").mkdir()
    for name, body in {"sbatch": "echo 1", "squeue": "", "scontrol": "", "sinfo": ""}.items():
        (tmp_path / "bin" / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / "bin" / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"), prepend=":")
    command = ["--", "baseline", "lead", url := signer.fresh()]
    for arguments in (["slurm"], ["slurm", "--dry-run"], ["ray", "--dry-run"]):
        assert main(["submit", *arguments, *command]) == 0
    work = RayStage(name="a", arguments=command[1:], log_path="log", reserved={})
    JobFolder("ray").save_plan(JobPlan(working_folder=".", at_once=1, max_restarts=0, stages=[work]))
    assert JobFolder("ray").plan().stages[0].arguments[-1] == url
    holders = sorted(filter(holds_secret, tmp_path.rglob("*")))
    assert [(path.suffix, path.stat().st_mode & 0o777) for path in holders] == [(".sbatch", 0o600), (".json", 0o600)]
    for path in holders:
        path.unlink()
