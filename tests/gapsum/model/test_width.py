import itertools

import pytest

from gapsum.model.family import architecture_of_size
from gapsum.model.modern.architecture import ModernArchitecture
from gapsum.model.modern.network import ModernNetwork
from gapsum.model.pegasus.architecture import PegasusArchitecture
from gapsum.runtime.errors import GapsumError


@pytest.mark.parametrize("family", [PegasusArchitecture, ModernArchitecture])
def test_the_width_of_a_preset_gives_that_preset(family):
    for (name, dimensions), other in itertools.product(family.sizes.items(), family.sizes):
        assert architecture_of_size(other, 500, width=dimensions.hidden) == architecture_of_size(name, 500)


@pytest.mark.parametrize("preset", ["tiny", "modern-tiny"])
def test_a_wider_model_is_larger_and_no_shallower(preset):
    shapes = [architecture_of_size(preset, 500, width=it) for it in [*range(32, 256, 32), *range(256, 4097, 64)]]
    for smaller, larger in itertools.pairwise(shapes):
        assert smaller.non_embedding_parameters < larger.non_embedding_parameters
        assert 1 <= smaller.decoder_layers <= larger.decoder_layers
        assert smaller.encoder_layers <= larger.encoder_layers


def test_sizes_between_and_beyond_the_presets():
    assert PegasusArchitecture.dimensions_at(640) == (9, 640, 2560, 10)
    assert ModernArchitecture.dimensions_at(896) == (21, 896, 2368, 14)
    assert ModernArchitecture.dimensions_at(2048) == (48, 2048, 5376, 32)


def test_other_sizes_override_those_of_the_width():
    shape = architecture_of_size("modern-tiny", 500, (5, None, None, 2), 4, width=192)
    assert (shape.hidden, shape.encoder_layers, shape.decoder_layers, shape.encoder_heads) == (192, 5, 4, 2)


@pytest.mark.parametrize(("width", "multiple"), [(100, 32), (288, 64)])
def test_a_width_is_a_whole_number_of_heads(width, multiple):
    with pytest.raises(GapsumError, match=f"--width .* multiple of {multiple}"):
        ModernArchitecture.dimensions_at(width)


def test_the_size_in_scaling_laws_is_all_weights_but_the_embedding_matrix():
    shape = architecture_of_size("modern-tiny", 501, width=96)
    weights = ModernNetwork(shape, dropout=0.0).parameters()
    assert shape.non_embedding_parameters == sum(it.numel() for it in weights if it.shape[0] != 501)
