"""Runs SentencePiece's trainer as a program, which reads lines from standard input and writes the model to its output.

The arguments are the trainer's options, as JSON, and the process id of the parent. In a process of its own, the trainer
can be interrupted, its log can be hidden, and its death can be explained.
"""

import json
import os
import sys
import threading
import time

from sentencepiece import SentencePieceTrainer


def _exit_with_parent(parent: int) -> None:
    """End this process when its parent has died."""
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(1)


if __name__ == "__main__":
    threading.Thread(target=_exit_with_parent, args=(int(sys.argv[2]),), daemon=True).start()
    lines = (line.rstrip(b"\n") for line in sys.stdin.buffer)
    SentencePieceTrainer.Train(sentence_iterator=lines, model_writer=sys.stdout.buffer, **json.loads(sys.argv[1]))
