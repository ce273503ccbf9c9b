"""Runs many gapsum commands on one set of real ranks, since starting ranks takes far longer than a tiny run."""

import json
import os
import subprocess
import sys
import tempfile


def run_on_ranks(count, commands):
    """Every command must succeed. Returns the ranks' standard error."""
    return script_on_ranks(count, __file__, json.dumps([[str(word) for word in command] for command in commands]))


def script_on_ranks(count, script, *given):
    """The script gets the ranks' meeting place as its first argument."""
    with tempfile.TemporaryDirectory() as folder, open(f"{folder}/log", "w+") as log:
        env = os.environ | {"WORLD_SIZE": str(count), "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
        paths = [os.path.dirname(__file__), *filter(None, [os.environ.get("PYTHONPATH")])]
        env |= {"CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": os.pathsep.join(paths)}
        arguments = [sys.executable, "-P", script, f"file://{folder}/store", *given]
        ranks = [subprocess.Popen(arguments, env=env | {"RANK": str(rank)}, stderr=log) for rank in range(count)]
        try:
            codes = [rank.wait(timeout=900) for rank in ranks]
        finally:
            for rank in ranks:
                rank.kill()
        log.seek(0)
        assert codes == [0] * count, log.read()
        return log.read()


if __name__ == "__main__":
    import torch.distributed as dist

    from gapsum.cli import main

    dist.init_process_group("gloo", sys.argv[1], rank=int(os.environ["RANK"]), world_size=int(os.environ["WORLD_SIZE"]))
    for command in json.loads(sys.argv[2]):
        print(*command, file=sys.stderr)
        if main(command):
            sys.exit(1)
        dist.barrier()
    dist.destroy_process_group()
