"""Where an export runs. Except in the last test, the GPUs and cuBLAS are pretended."""

import ctypes
import io
import json
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from small_models import TEXTS, snippet_of

from finetune import Summarizer
from finetune.summarizing.backends import exported
from finetune.summarizing.batch import workers
from finetune.summarizing.serving import command as serving
from gapsum.cli import main
from gapsum.runtime.errors import GapsumError

ctranslate2 = pytest.importorskip("ctranslate2")

REMEDY = "pip install nvidia-cublas-cu12"


@pytest.fixture(scope="module")
def export(pegasus, tmp_path_factory):
    out = tmp_path_factory.mktemp("devices") / "export"
    assert main(["export", str(pegasus), f"--out={out}"]) == 0
    return out


@pytest.fixture
def documents(tmp_path):
    (path := tmp_path / "documents.jsonl").write_text("".join(json.dumps({"document": it}) + "\n" for it in TEXTS))
    return path


@pytest.fixture
def machine(export, monkeypatch):
    """It has two GPUs, and can open the libraries in `loadable`. `events` are those and the translators' devices."""
    machine, translator = SimpleNamespace(gpus=2, loadable=set(), events=[]), ctranslate2.Translator

    def opened(path, mode):
        if path not in machine.loadable:
            raise OSError(f"{path}: cannot open shared object file")
        machine.events.append(path)

    def on_the_cpu(folder, device, **options):
        machine.events.append(device)
        return translator(folder)

    monkeypatch.setattr(torch.cuda, "is_available", lambda: machine.gpus > 0)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: machine.gpus)
    monkeypatch.setattr(ctranslate2, "get_cuda_device_count", lambda: machine.gpus)
    monkeypatch.setattr(ctranslate2, "Translator", on_the_cpu)
    monkeypatch.setattr(exported, "ctypes", SimpleNamespace(CDLL=opened, RTLD_LOCAL=ctypes.RTLD_LOCAL))
    return machine


def test_the_library_is_the_one_that_the_wheel_names():
    wheel = [path.read_bytes() for path in Path(f"{ctranslate2.__path__[0]}.libs").glob("libctranslate2*")]
    if not any(b"libcuda.so" in library for library in wheel):
        pytest.skip("this CTranslate2 is no wheel with CUDA")
    assert any(exported.CUBLAS.encode() in library for library in wheel)


@pytest.mark.parametrize("place", ["system", "package"])
@pytest.mark.parametrize("device", [None, "cuda", "cuda:1"])
def test_the_library_is_loaded_before_the_gpu_is_used(export, machine, place, device, tmp_path, monkeypatch, capfd):
    (packaged := tmp_path / "nvidia/cublas/lib/libcublas.so.12").parent.mkdir(parents=True)
    packaged.touch()
    monkeypatch.setattr(sys, "path", [*sys.path, str(tmp_path)])
    machine.loadable = {library := "libcublas.so.12" if place == "system" else str(packaged), str(packaged)}
    assert all(Summarizer(export, device=device)(TEXTS))
    assert machine.events == [library, "cuda"] and "CPU" not in capfd.readouterr().err


@pytest.mark.parametrize("way", ["Summarizer", "summarize", "summarize --out"])
def test_without_the_library_it_runs_on_the_cpu_and_warns_once(export, machine, documents, way, tmp_path, capfd):
    if way == "Summarizer":
        summarize = Summarizer(export)
        assert summarize(TEXTS) == summarize(TEXTS)
    else:
        flags = [f"--out={tmp_path / 'out.jsonl'}"] if "--out" in way else []
        assert main(["summarize", str(export), str(documents), *flags]) == 0
    assert machine.events == ["cpu"] and capfd.readouterr().err.count(REMEDY) == 1


@pytest.mark.parametrize("gpus_here", [0, 2])
def test_the_workers_of_a_cluster_cause_one_warning(
    export, machine, documents, gpus_here, tmp_path, monkeypatch, capfd
):
    def on_two_workers(batches, settings, gpus, store):
        assert gpus == 0
        machine.gpus = 1
        both = [workers._start_ray_worker(settings) for _ in range(2)]
        for number, batch in enumerate(batches):
            store(both[number % 2](batch))

    machine.gpus = gpus_here
    monkeypatch.setattr(workers, "_summarize_on_ray", on_two_workers)
    monkeypatch.setattr(torch, "set_num_threads", lambda count: None)
    monkeypatch.setattr(workers.Backend, "documents_per_batch", {"cpu": 2})
    assert main(["summarize", str(export), str(documents), f"--out={tmp_path / 'out.jsonl'}", "--workers=2"]) == 0
    assert machine.events == ["cpu", "cpu"] and capfd.readouterr().err.count(REMEDY) == 1


@pytest.mark.parametrize(("loadable", "gpus"), [(set(), 0), ({"libcublas.so.12"}, 2)])
def test_a_server_takes_only_gpus_that_it_can_use(export, machine, loadable, gpus, monkeypatch, capfd):
    def session(address, gpus):
        raise GapsumError(f"Ray was given {gpus} GPUs.")

    machine.loadable = loadable
    monkeypatch.setattr(serving, "ray_session", session)
    monkeypatch.setattr(serving, "_listen", lambda settings: io.BytesIO())
    assert main(["serve", str(export)]) == 2
    said = capfd.readouterr().err
    assert f"Ray was given {gpus} GPUs." in said and said.count(REMEDY) == (gpus == 0)


@pytest.mark.parametrize("device", ["cuda", "cuda:1"])
def test_a_gpu_that_was_asked_for_is_refused_with_the_remedy(export, machine, documents, device, monkeypatch, capfd):
    monkeypatch.setattr(serving, "ray_session", lambda *_, **__: pytest.fail("Ray was started."))
    monkeypatch.setattr(serving, "_listen", lambda settings: io.BytesIO())
    with pytest.raises(GapsumError, match=f"--device {device} .*libcublas.so.12.*{REMEDY}"):
        Summarizer(export, device=device)
    summarize = ["summarize", str(export), str(documents)]
    for command in (summarize, [*summarize, f"--out={documents.with_name('out.jsonl')}"], ["serve", str(export)]):
        assert main([*command, f"--device={device}"]) == 2
        assert REMEDY in capfd.readouterr().err
    assert not machine.events


def test_a_build_without_cuda_runs_on_the_cpu(export, machine, monkeypatch, capfd):
    monkeypatch.setattr(ctranslate2, "get_cuda_device_count", lambda: 0)
    Summarizer(export)
    assert machine.events == ["cpu"] and "CTranslate2 finds no GPU" in capfd.readouterr().err


@pytest.mark.parametrize(("gpus", "device"), [(0, None), (2, "cpu")])
def test_nothing_is_said_where_the_cpu_is_expected(export, machine, gpus, device, capfd):
    machine.gpus = gpus
    Summarizer(export, device=device)
    assert machine.events == ["cpu"] and "CPU" not in capfd.readouterr().err


def test_the_card_runs_without_the_library_and_names_it(export, machine):
    assert snippet_of(export)(TEXTS[0])
    assert machine.events == ["cpu"] and REMEDY in (export / "README.md").read_text()


@pytest.mark.gpu
def test_on_a_gpu_an_export_writes_the_summaries_of_the_cpu_or_names_the_remedy(export, capfd):
    summarize, expected = Summarizer(export), Summarizer(export, device="cpu")(TEXTS)
    assert sum(map(str.__eq__, summarize(TEXTS), expected)) >= len(TEXTS) - 1
    if exported.load_cublas():
        assert summarize._backend._translator.device == "cuda"
    else:
        assert capfd.readouterr().err.count(REMEDY) == 1
