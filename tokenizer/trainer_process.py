"""SentencePiece's trainer as a program: lines on stdin, the model on stdout.

Its arguments are the options, as JSON, and the id of its parent.
In a process of its own it can be interrupted, its log can be hidden, and its death can be explained.
"""

import json
import os
import sys
import threading
import time

from sentencepiece import SentencePieceTrainer


def _exit_with_parent(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(1)


if __name__ == "__main__":
    threading.Thread(target=_exit_with_parent, args=(int(sys.argv[2]),), daemon=True).start()
    lines = (line.rstrip(b"\n") for line in sys.stdin.buffer)
    SentencePieceTrainer.Train(sentence_iterator=lines, model_writer=sys.stdout.buffer, **json.loads(sys.argv[1]))
