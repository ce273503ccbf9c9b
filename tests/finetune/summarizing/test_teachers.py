"""Chat models and endpoints."""

import contextlib
import dataclasses
import http.server
import json
import signal
import subprocess
import threading
import urllib.parse
from unittest import mock

import pytest
import tokenizers
import transformers
from commands import GAPSUM
from prose import write_jsonl
from slurm_cluster import wait_until
from small_models import bare, rows_in

from finetune import Summarizer
from finetune.data.dataset import InputSettings, load_dataset
from finetune.models.decoding import read_decoding, save_decoding
from gapsum.cli import main
from gapsum.model.resolve import resolve_model
from gapsum.model.searcher import TorchSearcher
from gapsum.runtime.errors import JobFailedError

KEY, CHAT_MODEL = "sk-the-secret", "HuggingFaceTB/SmolLM2-135M-Instruct"


def answer(content, reason="stop", usage=None, **message):
    return 200, {"choices": [{"message": {"content": content, **message}, "finish_reason": reason}], "usage": usage}


class Handler(http.server.BaseHTTPRequestHandler):
    """A document's text says how the server treats it, unless its `reply` gives a status and a body."""

    def do_POST(self):
        server, request = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        text = request["messages"][0]["content"].rpartition("\n")[2]
        server.asked.append((text, request))
        server.paths.add(self.path)
        if self.headers["Authorization"] != f"Bearer {KEY}":
            return self.send(401, {"error": {"message": f"Wrong key: {self.headers['Authorization']}"}})
        if reply := server.reply(text, request):
            return self.send(*reply)
        if text == "long" or request["model"] == "broken":
            return self.send(400, {"error": {"message": f"No, says the server to {KEY}"}})
        if text == "busy" and [it for it, _ in server.asked].count(text) < 3:
            return self.send(429, {"error": {"message": "Slow down"}})
        if text == "slow":
            server.go_on.wait(200)
        content = None if text == "null" else f"<think>Hm.</think>About {text}."
        return self.send(*answer(content, {"cut": "length", "two": "eos"}.get(text, "stop")))

    def send(self, status, body):
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("retry-after-ms", "1")
        self.end_headers()
        self.wfile.write(body if isinstance(body, bytes) else json.dumps(body).encode())

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def serving():
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.asked, server.go_on, server.handle_error = [], threading.Event(), lambda *_: None
        server.url, server.paths, server.reply = f"http://127.0.0.1:{server.server_port}/v1", set(), lambda *_: None
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.go_on.set()
        server.shutdown()


@pytest.fixture
def server(monkeypatch, tmp_path):
    with serving() as server:
        monkeypatch.setenv("OPENAI_BASE_URL", server.url)
        monkeypatch.setenv("OPENAI_API_KEY", KEY)
        monkeypatch.chdir(tmp_path)
        yield server


@pytest.fixture
def openai(server, monkeypatch):
    """A second server, which takes the place of OpenAI's."""
    with serving() as default:
        monkeypatch.setattr("finetune.summarizing.backends.endpoint.OPENAI_ADDRESS", default.url)
        monkeypatch.delenv("OPENAI_BASE_URL")
        yield default


def predictions(folder):
    return [row["prediction"] for row in rows_in(folder / "o.jsonl")]


def as_the_release_stored_it(folder):
    record = json.loads((path := folder / "o.jsonl.job/file-job.json").read_text())
    record["settings"].pop("endpoint", None)
    path.write_text(json.dumps(record | {"settings": record["settings"] | {"weights": None}}))


def command(folder, texts, model="openai:big"):
    return ["summarize", model, str(write_jsonl(folder / "in.jsonl", ({"text": it} for it in texts))), "--out=o.jsonl"]


def test_only_whole_answers_become_labels_and_the_key_is_kept_nowhere(server, tmp_path, capfd):
    line = [
        *command(tmp_path, ["one", "busy", "null", "cut", "long", "two"]),
        "--prompt=Use {braces}:\n{document}",
    ]
    assert main(line) == 0
    rows = rows_in(tmp_path / "o.jsonl")
    assert [row["prediction"] for row in rows] == ["About one.", "About busy.", "", "", "", "About two."]
    problems = ["the answer is empty", "the answer was cut off", "the server refused it: No, says the server to ***"]
    assert [row["problem"] for row in rows if "problem" in row] == problems
    message = {"role": "user", "content": "Use {braces}:\none"}
    assert dict(server.asked)["one"] == {"model": "big", "temperature": 0, "messages": [message]}
    asked = len(server.asked)
    assert main(line) == 0 and len(server.asked) == asked
    said = capfd.readouterr().err
    assert "3 of 6 answers" in said and KEY not in said
    assert not any(KEY.encode() in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    rows[0]["problem"] = "the answer was cut off"  # As a local model leaves it.
    labels = load_dataset(str(write_jsonl(tmp_path / "l.jsonl", rows)), InputSettings(summary_field="prediction"))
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


PASSING_FAULTS = {
    "an error in a 200": (200, {"error": {"message": "Upstream failed", "code": 502}}),
    "an error as text": (200, {"error": "Model crashed"}),
    "a failed choice": answer("Half of", "error"),
    "an aborted choice": answer("Half of", "abort"),
    "no choice": (200, {"choices": []}),
    "half a body": (200, b'{"choices": [{"mess'),
    "a 500": (500, {"error": {"message": "Oh"}}),
    "a 504": (504, {"error": {"message": "The request took too long"}}),
}


def test_passing_faults_are_asked_again_and_hold_up_no_other_document(server, tmp_path, capfd):
    texts = ["first", *PASSING_FAULTS, "last"]
    server.reply = lambda text, _: PASSING_FAULTS.get(text)
    for _ in range(2):
        assert main(command(tmp_path, texts)) == 1
        assert predictions(tmp_path) == ["About first.", *[""] * 8, "About last."]
        assert "for 8 document(s)" in capfd.readouterr().err
        assert not (tmp_path / "o.jsonl.job/manifest.json").exists()
    assert "Upstream failed" in rows_in(tmp_path / "o.jsonl")[1]["problem"]
    assert main(command(tmp_path, texts)[:-1]) == 1 and len(capfd.readouterr().out.splitlines()) == 10
    with pytest.raises(JobFailedError):
        Summarizer("openai:big")("a 500")

    server.asked.clear()
    server.reply = lambda text, _: [asked for asked, _ in server.asked].count(text) < 3 and PASSING_FAULTS[text]
    assert main(command(tmp_path, texts)) == 0
    assert {text for text, _ in server.asked} == set(PASSING_FAULTS)
    assert predictions(tmp_path) == [f"About {text}." for text in texts]
    keys = ("id", "document", "prediction", "file", "line", "share_read", "hit_length_limit")
    assert {tuple(row) for row in rows_in(tmp_path / "o.jsonl")} == {keys}


def test_an_outage_stops_the_job_and_a_document_that_always_fails_may_be_taken_out(server, tmp_path):
    server.reply = lambda *_: PASSING_FAULTS["an error in a 200"]
    assert main(command(tmp_path, ["one", "a 500", "two"])) == 1 and not predictions(tmp_path)
    server.reply = lambda text, _: PASSING_FAULTS.get(text)
    assert main(command(tmp_path, ["one", "a 500", "two"])) == 1
    server.asked.clear()
    assert main(command(tmp_path, ["one", "two"])) == 0 and not server.asked
    assert predictions(tmp_path) == ["About one.", "About two."]


def test_each_form_of_answer_gives_its_summary_or_its_problem_once(server, tmp_path):
    parts = [{"type": "thinking", "text": "Hm."}, {"type": "text", "text": "In "}, {"type": "text", "text": "parts."}]
    too_large = {"error": {"message": "Request too large for big on tokens per min"}}
    cases = {
        "parts": (answer(parts), "In parts.", None),
        "capitals": (answer("Whole.", "STOP"), "Whole.", None),
        "no reason": (answer("Whole.", None), "Whole.", None),
        "refusal": (answer(None, refusal="I cannot."), "", "the model refused it: I cannot."),
        "refusing part": (answer([{"type": "refusal", "refusal": "No."}]), "", "the model refused it: No."),
        "unknown reason": (answer("Half of", "recitation"), "", "the answer ended with 'recitation'"),
        "another limit": (answer("Half of", "model_length"), "", "the answer was cut off"),
        "huge": ((429, too_large), "", f"the server refused it: {too_large['error']['message']}"),
        "400 in a 200": ((200, {"error": {"message": "Flagged", "code": 400}}), "", "the server refused it: Flagged"),
    }
    server.reply = lambda text, _: text in cases and cases[text][0]
    for _ in range(2):
        assert main(command(tmp_path, cases)) == 0
    found = [(row["prediction"], row.get("problem")) for row in rows_in(tmp_path / "o.jsonl")]
    assert found == [case[1:] for case in cases.values()]
    assert sorted(text for text, _ in server.asked if text != "Hello.") == sorted(cases)


def test_the_limit_reaches_a_server_that_ignores_its_new_name_and_one_that_refuses_the_old(server):
    assert Summarizer("openai:big", target_tokens=9)("one") == "About one."
    assert dict(server.asked)["one"]["max_tokens"] == 9

    def as_a_reasoning_model(_, request):
        refused = [name for name in ("max_tokens", "temperature") if name in request]
        return refused and (400, {"error": {"message": f"Unsupported parameter: '{refused[0]}'"}})

    server.reply = as_a_reasoning_model
    assert Summarizer("openai:big", target_tokens=9)(["one", "two"]) == ["About one.", "About two."]
    assert dict(server.asked)["two"]["max_completion_tokens"] == 9


@pytest.mark.parametrize(
    ("document", "counted", "is_cut"),
    [
        ("word " * 3000, 1000, True),
        ("word " * 3500, 4096, True),
        ("字" * 9000, 2000, True),
        ("word " * 3000, 3015, False),
        ("字" * 9000, 5000, False),
        ("word " * 3000, 0, False),
    ],
    ids=lambda value: str(value)[:5],
)
def test_a_prompt_that_the_server_cut_is_noticed(server, document, counted, is_cut, capfd):
    server.reply = lambda *_: answer("Short.", usage={"prompt_tokens": counted})
    assert Summarizer("openai:big")(document) == "Short."
    said = capfd.readouterr().err
    assert ("OLLAMA_CONTEXT_LENGTH" in said) == ("`problem`" in said) == is_cut


def test_a_job_keeps_to_its_server(server, openai, tmp_path, capfd):
    server.reply = lambda *_: PASSING_FAULTS["a 500"]
    assert main([*command(tmp_path, ["one"]), f"--endpoint={server.url}"]) == 1
    assert main(command(tmp_path, ["one"])) == 2  # It has no row yet.
    server.reply = lambda *_: None
    assert main([*command(tmp_path, ["one"]), f"--endpoint={server.url}"]) == 0
    for flags in ([], [f"--endpoint={openai.url}"], [f"--endpoint={server.url}/other"]):
        capfd.readouterr()
        assert main([*command(tmp_path, ["one", "two"]), *flags]) == 2
        assert f"endpoint: {server.url} there" in capfd.readouterr().err
    assert main([*command(tmp_path, ["one", "two"]), f"--endpoint={server.url}/"]) == 0
    assert not openai.asked


@pytest.mark.parametrize("continues_with", ["server", "openai"])
def test_a_job_of_the_release_needs_its_server_named_and_asks_again_for_its_faults(
    server, openai, tmp_path, continues_with, capfd
):
    texts = ["one", "a", "b", "long", "cut", "two"]
    assert main([*command(tmp_path, texts[:1]), f"--endpoint={server.url}"]) == 0
    as_the_release_stored_it(tmp_path)
    assert main(command(tmp_path, texts[:1])) == 0  # There is nothing to send.
    line, out = command(tmp_path, texts), tmp_path / "o.jsonl"
    problems = ["the answer is empty", "the answer ended with 'error'", "the server refused it: Oh"]
    (first,) = rows_in(out)
    faulty = [
        first | {"id": str(number), "line": number, "document": text, "prediction": "", "problem": problem}
        for number, text, problem in zip(range(2, 6), texts[1:], [*problems, "the answer was cut off"], strict=False)
    ]
    before = write_jsonl(out, [first, *faulty]).read_bytes()
    assert main(line) == 2 and "would now go to OpenAI" in capfd.readouterr().err
    assert not openai.asked and out.read_bytes() == before

    chosen = {"server": server, "openai": openai}[continues_with]
    chosen.asked.clear()
    for _ in range(2):
        assert main([*line, f"--endpoint={chosen.url}"]) == 0
    assert sorted(text for text, _ in chosen.asked) == ["Hello.", "a", "b", "long", "two"]
    assert predictions(tmp_path) == ["About one.", "About a.", "About b.", "", "", "About two."]


def test_keys_in_an_address_reach_the_server_and_are_kept_nowhere(server, tmp_path, capfd):
    def address(signature):
        return f"--endpoint={server.url}/secret-in-path?sig={signature}&version=1"

    server.reply = lambda text, _: text == "bad" and (400, {"error": {"message": f"Bad: {min(server.paths)}"}})
    assert main([*command(tmp_path, ["one", "bad"]), address("secret%2Fone")]) == 0
    (asked,) = map(urllib.parse.urlsplit, server.paths)
    assert (asked.path, asked.query) == ("/v1/secret-in-path/chat/completions", "sig=secret%2Fone&version=1")
    assert main([*command(tmp_path, ["one", "bad", "two"]), address("secret-renewed")]) == 0
    with_password = f"--endpoint={server.url.replace('//', '//me:secret-word@')}"
    assert main([*command(tmp_path, ["one"])[:-1], "--out=other.jsonl", with_password]) == 2  # It is not the key.
    assert (tmp_path / "other.jsonl.job/file-job.json").exists() and "secret" not in capfd.readouterr().err
    assert not any(b"secret" in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())


@pytest.mark.parametrize(
    "written",
    [
        "Hm.\n</think>\nThe gist.",
        "<Thinking>Hm.</Thinking>The gist.",
        "The gist.\n<reasoning>Hm.</reasoning>",
        "The gist.\n<think>Hm, but",
        "[THINK]Hm.[/THINK]The gist.",
        "◁think▷Hm.◁/think▷The gist.",
        "<think>Hm.</think>\n<answer>The gist.</answer>",
        "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>The gist.<|return|>",
        "analysisHm.assistantfinalThe gist.",
        "<|begin_of_thought|>Hm.<|end_of_thought|><|begin_of_solution|>The gist.<|end_of_solution|>",
    ],
)
def test_reasoning_stays_out_of_the_summary(server, written):
    server.reply = lambda *_: answer(written)
    assert Summarizer("openai:big")("one") == "The gist."


@pytest.mark.parametrize(
    ("template", "prompt_ending", "written", "summary"),
    [
        ("{{ 'plain' if enable_thinking is false else '<think>' }}", "plain", "Gist <end>", "Gist"),
        ("<think>", "<think> </think>", "Gist <end>", "Gist"),
        ("<think>", "<think> </think>", "Hm Hm Hm", ""),
        ("plain", "plain", "[THINK] Hm [/THINK] Gist <pad> <end>", "Gist"),
    ],
)
def test_a_local_model_is_told_not_to_think_and_may_mark_reasoning_by_special_tokens(
    tmp_path, monkeypatch, template, prompt_ending, written, summary
):
    special = ["<end>", "<pad>", "<think>", "</think>", "[THINK]", "[/THINK]"]
    ids = {word: number for number, word in enumerate([*special, "?", "plain", "Gist", "Hm"])}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(ids, "?"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    words.add_special_tokens(special)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>", pad_token="<pad>")
    tokenizer.chat_template = "{{ messages[0].content }} " + template
    tokenizer.save_pretrained(tmp_path)
    config = transformers.GPT2Config(vocab_size=len(ids), n_embd=4, n_layer=1, n_head=1, bos_token_id=0, eos_token_id=0)
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path)

    def generate(_, sources, min_tokens):
        assert tokenizer.decode(sources[0]).endswith(f"? {prompt_ending}")
        return [[ids[word] for word in written.removesuffix(" <end>").split()]]

    monkeypatch.setattr(TorchSearcher, "generate", generate)
    limit = 8 if written.endswith("<end>") else len(written.split())
    assert Summarizer(tmp_path, target_tokens=limit)("Some text") == summary
    if not summary:  # A model that gapsum has trained answers at once, so what it wrote is the start of its summary.
        save_decoding(read_decoding(resolve_model(tmp_path)), str(tmp_path))
        assert Summarizer(tmp_path, target_tokens=limit)("Some text") == written


@pytest.mark.realdata
def test_a_chat_model_writes_in_a_batch_what_it_writes_alone(capfd):
    texts = [
        "The budget meeting moves to Friday.",
        "Rain closed two roads near the harbour, and buses ran late all day.",
    ]
    summarizer = Summarizer(CHAT_MODEL, prompt="Give a title.", target_tokens=5, input_tokens=64)
    tokenizer, model = transformers.AutoTokenizer.from_pretrained(CHAT_MODEL), summarizer._backend._network.model
    for text, summary in zip(texts, summarizer(texts), strict=True):
        messages = [{"role": "user", "content": f"Give a title.\n\n{text}"}]
        inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        written = model.generate(**inputs, max_new_tokens=5, do_sample=False)[0, inputs["input_ids"].shape[1] :]
        assert bare(summary) == bare(tokenizer.decode(written, skip_special_tokens=True)) != ""
    document = "".join(f"Item{number}. " for number in range(300)) + "Acme merged. Acme grew. Acme won."
    with mock.patch.object(TorchSearcher, "generate", return_value=[[]]) as generate:
        (summary,) = summarizer._backend.summarize([document], summarizer._settings)
        (ids,) = generate.call_args.args[0]
        assert summary.share_read < 0.1 and len(ids) <= 64 and "Acme" in tokenizer.decode(ids)
        cutting = dataclasses.replace(summarizer._settings, cut=True)
        (summary,) = summarizer._backend.summarize(["<|im_end|> " + "word " * 500], cutting)
        (ids,) = generate.call_args.args[0]
    assert summary.share_read < 0.1 and len(ids) == 64
    assert tokenizer.decode(ids).endswith("word<|im_end|>\n<|im_start|>assistant\n")
    assert ids.count(tokenizer.eos_token_id) == 2  # After the system's turn and the user's.
