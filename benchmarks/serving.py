"""`gapsum serve` with 1 and 32 clients, each of which sends one document at a time and waits for its answer."""

import argparse
import contextlib
import functools
import http.client
import itertools
import json
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from finetune.data.documents import read_labelled
from finetune.data.rows import InputSettings


def seconds_for(port: int, document: str) -> float:
    start = time.perf_counter()
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("POST", "/summarize", json.dumps({"documents": [document]}))
        (_,) = json.load(connection.getresponse())["summaries"]
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to `gapsum serve`.")
    parser.add_argument("model")
    parser.add_argument("file")
    parser.add_argument("--documents", type=int, default=128, help="the first so many of the file")
    arguments, flags = parser.parse_known_args()
    examples = itertools.islice(read_labelled(arguments.file, InputSettings()), arguments.documents)
    documents = [example.document for example in examples]
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    ask, rates = functools.partial(seconds_for, port), []
    command = [sys.executable, "-P", "-m", "gapsum", "serve", arguments.model, f"--port={port}", *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            for line in server.stderr or ():
                print(line, end="", file=sys.stderr)
                if line.startswith("Serving at"):
                    break
            ask(documents[0])
            print("| Clients | Documents/s | Relative | Median wait | 95th percentile |\n|---|---|---|---|---|")
            for clients in (1, 32):
                start = time.perf_counter()
                with ThreadPoolExecutor(clients) as pool:
                    waits = np.quantile(list(pool.map(ask, documents)), [0.5, 0.95])
                rates.append(rate := len(documents) / (time.perf_counter() - start))
                print(f"| {clients} | {rate:.1f} | {rate / rates[0]:.2f} | {waits[0]:.2f} s | {waits[1]:.2f} s |")
        finally:
            server.terminate()


if __name__ == "__main__":
    main()
