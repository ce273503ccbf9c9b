"""From a corpus to a pretrained PEGASUS. Only the names in `__all__` are public."""

from pretrain.corpora.command import corpus
from pretrain.corpora.settings import CorpusSettings
from pretrain.gaps.command import SelectSettings, select
from pretrain.sharding.command import shard
from pretrain.sharding.settings import ShardSettings
from pretrain.sharding.verify import VerifySettings, verify
from pretrain.shards.folder import ShardFolder
from pretrain.shards.inspect import InspectSettings, inspect
from pretrain.shards.member import decode_example
from pretrain.training.command import PretrainSettings, pretrain

__all__ = [
    "CorpusSettings",
    "InspectSettings",
    "PretrainSettings",
    "SelectSettings",
    "ShardFolder",
    "ShardSettings",
    "VerifySettings",
    "corpus",
    "decode_example",
    "inspect",
    "pretrain",
    "select",
    "shard",
    "verify",
]
