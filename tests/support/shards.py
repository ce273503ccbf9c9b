"""Real shard folders, written by the product's own job in this process, without Ray."""

from prose import write_corpus

from gapsum.cli import main
from pretrain.sharding.command import shard_with_workers
from pretrain.sharding.settings import ShardSettings


class WorkersInThisProcess:
    def run(self, spec, sources):
        worker = spec.make_worker()
        return (worker(batch) for source in sources for batch in source)

    def close(self):
        pass


in_this_process = WorkersInThisProcess()


def make_shards(corpus_path, tokenizer_folder, out, **settings):
    """Returns the ShardFolder. `tar_text_mb=0.02` makes several tars of a small corpus."""
    settings = ShardSettings(corpus=corpus_path, tokenizer=tokenizer_folder, out=out, **settings)
    return shard_with_workers(settings, in_this_process)


def small_tokenizer(folder):
    """Trains a vocabulary of 1,000 pieces on generated prose, and returns its folder."""
    folder.mkdir(parents=True, exist_ok=True)
    corpus = write_corpus(folder / "prose.jsonl", 600, seed=99)
    assert main(["tokenizer", "train", str(corpus), "--out", str(folder / "tokenizer"), "--vocab-size", "1000"]) == 0
    return folder / "tokenizer"


def contents(folder, *, job=True):
    """The bytes of every file in a shard folder, by name; without the journal if `job` is false."""
    paths = {path.relative_to(folder).as_posix(): path for path in sorted(folder.rglob("*")) if path.is_file()}
    # A scheduler may still be writing and removing its own files in .jobs/.
    left_out = (".jobs/",) if job else (".jobs/", "job/")
    return {name: path.read_bytes() for name, path in paths.items() if not name.startswith(left_out)}
