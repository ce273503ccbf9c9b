import os
import sys
from pathlib import Path

from ranks import script_on_ranks

from gapsum.runtime.errors import GapsumError, StoppedError
from gapsum.training.distributed.launch import RENDEZVOUS_VARIABLE, RankInfo
from gapsum.training.distributed.world import connect_ranks


def test_a_stopped_rank_leaves_no_thread_of_its_host_group_to_abort_the_exit():
    assert script_on_ranks(2, __file__).count("the host group's threads have ended") == 2


def gloo_threads():
    return sum("pt_gloo" in name.read_text() for name in Path("/proc/self/task").glob("*/comm"))


if __name__ == "__main__":
    os.environ[RENDEZVOUS_VARIABLE], rank = sys.argv[1], int(os.environ["RANK"])
    try:
        with connect_ranks(RankInfo(rank, 2, rank, 2), False) as world:
            world.gather_numbers([0])
            of_both_groups = gloo_threads()
            world.raise_if_any_failed(StoppedError("Stopped."))
    except GapsumError:
        assert gloo_threads() == of_both_groups // 2 > 0, (gloo_threads(), of_both_groups)
        print("the host group's threads have ended", file=sys.stderr)
