import peft
import pytest
import safetensors.torch
import torch
import transformers
from specs import PAIRS, loss_of, saved, their_loss

from gapsum.io import storage
from gapsum.io.models.model_source import local_folder
from gapsum.io.tensor_file import stored_tensors
from gapsum.model.family import FAMILIES, architecture_of_size
from gapsum.runtime.errors import GapsumError


def stored(network, folder):
    safetensors.torch.save_file(network.state_dict(), folder / "weights")
    return stored_tensors(str(folder / "weights"))


@pytest.mark.parametrize("kind", ["pegasus", "modern", "t5", "bart", "marian"])
def test_every_adapter_learns_and_peft_gives_the_same_model(kind, tmp_path):
    base, family, shape = str(tmp_path / "base"), FAMILIES.get(kind, FAMILIES["transformers"]), None
    if kind == "modern":
        new = family.spec(shape := architecture_of_size("modern-tiny", 60, (2, 16, 24, 2)))
        new.save(base, stored(new.network(), tmp_path))
    else:
        saved(kind, base)
        shape = family.read_architecture(storage.read_json(f"{base}/config.json"), kind)
    spec = family.spec(shape, base, lora=2)
    network = spec.network_for_training(resuming=False, recompute=True).train()
    loss_of(spec, network).backward()
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(base).eval()
    linear = [name for name, it in model.named_modules() if isinstance(it, torch.nn.Linear) and "lm_head" not in name]
    ups = {name: it for name, it in network.named_parameters() if "lora_B" in name}
    assert len(ups) == len(linear) == len(network.state_dict()) / 2
    assert [name for name, it in ups.items() if not it.grad.abs().max() > 0] == []

    before = loss_of(spec, network).item()
    for up in ups.values():
        up.data.normal_(std=0.02)
    loss = loss_of(spec, network).item()
    assert loss != pytest.approx(before, rel=1e-3)
    for name in ("adapter", "model"):
        spec.save(str(tmp_path / name), stored(network, tmp_path))
    merged = transformers.AutoModelForSeq2SeqLM.from_pretrained(tmp_path / "model")
    for theirs in (peft.PeftModel.from_pretrained(model, tmp_path / "adapter"), merged):
        assert sum(their_loss(theirs, pair) for pair in PAIRS).item() == pytest.approx(loss, rel=1e-4)
    again = family.spec(shape, local_folder(str(tmp_path / "adapter"), weights=True))
    assert loss_of(again, again.network()).item() == pytest.approx(loss, rel=1e-4)

    storage.copy_file(str(tmp_path / "model/model.safetensors"), f"{base}/model.safetensors")
    with pytest.raises(GapsumError, match="has changed during the training"):
        spec.save(str(tmp_path / "later"), stored(network, tmp_path))
