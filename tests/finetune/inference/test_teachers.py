"""Chat models and endpoints."""

import http.server
import json
import signal
import subprocess
import threading

import pytest
import transformers
from commands import GAPSUM
from prose import write_jsonl
from slurm_cluster import wait_until
from small_models import bare, rows_in

from finetune import Summarizer
from finetune.data.dataset import ColumnSettings, load_dataset
from gapsum.cli import main

KEY, CHAT_MODEL = "sk-the-secret", "HuggingFaceTB/SmolLM2-135M-Instruct"


class Handler(http.server.BaseHTTPRequestHandler):
    """A document's text says how the server treats it."""

    def do_POST(self):
        server, request = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        text = request["messages"][0]["content"].rpartition("\n")[2]
        server.asked.append((text, request))
        if self.headers["Authorization"] != f"Bearer {KEY}":
            return self.send(401, {"error": {"message": f"Wrong key: {self.headers['Authorization']}"}})
        if "max_completion_tokens" in request:
            return self.send(400, {"error": {"message": "Unknown: max_completion_tokens"}})
        if text == "long" or request["model"] == "broken":
            return self.send(400, {"error": {"message": f"No, says the server to {KEY}"}})
        if text == "busy" and [it for it, _ in server.asked].count(text) < 3:
            return self.send(429, {"error": {"message": "Slow down"}})
        if text == "poison":
            return self.send(500, {"error": {"message": "Oh"}})
        if text == "slow":
            server.go_on.wait(200)
        content = None if text == "null" else f"<think>Hm.</think>About {text}."
        choice = {"message": {"content": content}, "finish_reason": {"cut": "length", "two": "eos"}.get(text, "stop")}
        return self.send(200, {"choices": [choice]})

    def send(self, status, body):
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("retry-after-ms", "1")
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch, tmp_path):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.asked, server.go_on, server.handle_error = [], threading.Event(), lambda *_: None
        monkeypatch.setenv("OPENAI_BASE_URL", f"http://127.0.0.1:{server.server_port}/v1")
        monkeypatch.setenv("OPENAI_API_KEY", KEY)
        monkeypatch.chdir(tmp_path)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.go_on.set()
        server.shutdown()


def command(folder, texts, model="openai:big"):
    return ["summarize", model, str(write_jsonl(folder / "in.jsonl", ({"text": it} for it in texts))), "--out=o.jsonl"]


def test_only_whole_answers_become_labels_and_the_key_is_kept_nowhere(server, tmp_path, capfd):
    line = [
        *command(tmp_path, ["one", "busy", "null", "cut", "long", "poison", "two"]),
        "--prompt=Use {braces}:\n{document}",
    ]
    assert main(line) == 0
    rows = rows_in(tmp_path / "o.jsonl")
    assert [row["prediction"] for row in rows] == ["About one.", "About busy.", "", "", "", "", "About two."]
    problems = ["the answer is empty", "the answer was cut off", "the server refused it: No, says the server to ***"]
    assert [row["problem"] for row in rows if "problem" in row] == [*problems, "the server refused it: Oh"]
    message = {"role": "user", "content": "Use {braces}:\none"}
    assert dict(server.asked)["one"] == {"model": "big", "temperature": 0, "messages": [message]}
    asked = len(server.asked)
    assert main(line) == 0 and len(server.asked) == asked
    said = capfd.readouterr().err
    assert "4 of 7 answers" in said and KEY not in said
    assert not any(KEY.encode() in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    rows[0]["problem"] = "the answer was cut off"  # As a local model leaves it.
    labels = load_dataset(str(write_jsonl(tmp_path / "l.jsonl", rows)), ColumnSettings(summary_field="prediction"))
    assert sorted(it.document for split in labels.splits.values() for it in split) == ["busy", "two"]


def test_a_kill_loses_no_answer_that_came_before_its_turn(server, tmp_path):
    texts = ["a", "slow", *map(str, range(20))]
    with subprocess.Popen([*GAPSUM, *command(tmp_path, texts)]) as process:
        wait_until(
            lambda: len(list(tmp_path.glob("o.jsonl.job/parts/*.jsonl"))) == 20 and rows_in(tmp_path / "o.jsonl")
        )
        process.send_signal(signal.SIGKILL)
    server.go_on.set()
    assert main(command(tmp_path, texts)) == 0
    assert [row["prediction"] for row in rows_in(tmp_path / "o.jsonl")] == [f"About {text}." for text in texts]
    assert sorted(text for text, _ in server.asked) == sorted([*texts, "slow"])


def test_faults_that_are_not_a_documents_stop_the_job(server, tmp_path, capfd, monkeypatch):
    assert main(command(tmp_path, ["one"], "openai:broken")) == 2
    assert "refuses to run broken (400)" in capfd.readouterr().err
    assert main([*command(tmp_path, ["one"]), "--beams=2"]) == 2
    assert "--beams does not apply" in capfd.readouterr().err
    monkeypatch.setenv("OPENAI_API_KEY", "sk-wrong")
    assert main(command(tmp_path, ["one"])) == 2
    said = capfd.readouterr().err
    assert "Check OPENAI_API_KEY" in said and "sk-wrong" not in said and not rows_in(tmp_path / "o.jsonl")


def test_an_older_server_is_given_the_limit_by_its_older_name(server):
    assert Summarizer("openai:big", target_tokens=9)(["one", "two"]) == ["About one.", "About two."]
    assert dict(server.asked)["one"]["max_tokens"] == 9


@pytest.mark.realdata
def test_a_chat_model_writes_in_a_batch_what_it_writes_alone(capfd):
    texts = [
        "The budget meeting moves to Friday.",
        "Rain closed two roads near the harbour, and buses ran late all day.",
    ]
    summarizer = Summarizer(CHAT_MODEL, prompt="Give a title.", target_tokens=5, input_tokens=64)
    tokenizer, model = transformers.AutoTokenizer.from_pretrained(CHAT_MODEL), summarizer._backend._model
    for text, summary in zip(texts, summarizer(texts), strict=True):
        messages = [{"role": "user", "content": f"Give a title.\n\n{text}"}]
        inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        written = model.generate(**inputs, max_new_tokens=5, do_sample=False)[0, inputs["input_ids"].shape[1] :]
        assert bare(summary) == bare(tokenizer.decode(written, skip_special_tokens=True)) != ""
    ids, cut = summarizer._backend._prompt("<|im_end|> " + "word " * 500, 64, summarizer._settings)
    assert cut and len(ids) == 64 and tokenizer.decode(ids).endswith("word<|im_end|>\n<|im_start|>assistant\n")
    assert ids.count(tokenizer.eos_token_id) == 2  # After the system's turn and the user's.
