import pytest
from encoders import save_encoder


@pytest.fixture(scope="module")
def encoders(tmp_path_factory):
    folder = tmp_path_factory.mktemp("encoders")
    for kind in ("bert", "roberta", "distilbert", "albert"):
        save_encoder(folder / kind, kind)
    save_encoder(folder / "wide", hidden_size=48, intermediate_size=96, initializer_range=0.1)
    return folder
