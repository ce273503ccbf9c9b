import os
import shutil
from pathlib import Path

import pytest

REAL_DATA = os.environ.get("GAPSUM_REAL_DATA")


def pytest_runtest_setup(item):
    if item.get_closest_marker("slurm") and not shutil.which("slurmctld"):
        pytest.skip("Slurm is not installed")
    if item.get_closest_marker("cluster") and not item.config.option.markexpr and item.config.args == ["tests"]:
        pytest.skip("it is slow: `make test-cluster` runs it")
    if item.get_closest_marker("rehearsal") and item.config.option.markexpr != "rehearsal":
        pytest.skip("it needs torch's CUDA build: `make test-rehearsal` runs it")
    if item.get_closest_marker("realdata") and not REAL_DATA:
        pytest.skip("GAPSUM_REAL_DATA does not name a folder of real corpora")
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("there is no CUDA device")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["GAPSUM_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def real_data(request):
    return request.config.invocation_params.dir / Path(REAL_DATA)


@pytest.fixture(scope="session")
def small_tokenizer(tmp_path_factory):
    from prose import write_corpus

    from tokenizer.train import TokenizerSettings, train_tokenizer

    folder = tmp_path_factory.mktemp("small")
    corpus = write_corpus(folder / "corpus.jsonl", 600)
    train_tokenizer(TokenizerSettings(corpus=corpus, out=folder / "tokenizer", vocab_size=1000))
    return folder / "tokenizer"


@pytest.fixture(scope="session")
def small_shards(small_tokenizer):
    """One training tar, so that any run of several ranks has fewer shards than ranks."""
    from shards import make_shards

    folder = small_tokenizer.parent
    make_shards(folder / "corpus.jsonl", small_tokenizer, folder / "shards")
    return folder / "shards"


@pytest.fixture(scope="session")
def pegasus(tmp_path_factory, small_tokenizer):
    from small_models import own_model

    return own_model(tmp_path_factory.mktemp("pegasus"), small_tokenizer)
