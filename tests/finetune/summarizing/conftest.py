import pytest
from labelled import rows
from prose import write_jsonl
from small_models import TEXTS

from gapsum.cli import main


@pytest.fixture
def run_line(tmp_path, monkeypatch, capfd):
    """Runs a command line in a folder that has labelled `data.jsonl` and `in.jsonl`, and returns its messages."""
    monkeypatch.chdir(tmp_path)
    write_jsonl(tmp_path / "data.jsonl", rows(10, 0))
    write_jsonl(tmp_path / "in.jsonl", [{"text": TEXTS[0]}])

    def messages(tuning_flags, line, expect=0):
        capfd.readouterr()
        flags = tuning_flags if line.startswith(("finetune", "sweep")) else []
        code = main([*line.split(), *flags])
        said = capfd.readouterr().err
        assert code == expect, said
        return said

    return messages
