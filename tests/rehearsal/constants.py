"""The compiler folds constants by computing them on the device, where the null runtime would make them all zero."""

import torch
from torch._inductor.fx_passes.joint_graph import UniformValueConstantFolder
from torch.utils._python_dispatch import TorchDispatchMode


class _OnTheCpu(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, arguments=(), named=None):
        named = named or {}
        return operator(*arguments, **named | {"device": torch.device("cpu")} if "device" in named else named)


def fold_on_the_cpu():
    fold = UniformValueConstantFolder.run

    def folding(folder):
        with _OnTheCpu():
            return fold(folder)

    UniformValueConstantFolder.run = folding
