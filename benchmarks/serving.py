"""Measures the throughput and the latency of `gapsum serve` with 1 and with 32 clients.

    python -m benchmarks.serving MODEL FILE [flags of gapsum serve]

Each client sends one document at a time, and waits for its answer.
"""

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
from gapsum.labelled.rows import InputSettings


def time_request(port: int, document: str) -> float:
    """Send one document to the local server, and return the seconds until its summary has arrived."""
    start = time.perf_counter()
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("POST", "/summarize", json.dumps({"documents": [document]}))
        (_,) = json.load(connection.getresponse())["summaries"]
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        epilog="Other flags go to `gapsum serve`.",
    )
    parser.add_argument("model")
    parser.add_argument("file")
    parser.add_argument(
        "--documents", type=int, default=128, help="how many documents to take from the start of the file"
    )
    arguments, flags = parser.parse_known_args()
    examples = itertools.islice(read_labelled(arguments.file, InputSettings()), arguments.documents)
    documents = [example.document for example in examples]
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    ask = functools.partial(time_request, port)
    speeds = []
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
                    waits = list(pool.map(ask, documents))
                speed = len(documents) / (time.perf_counter() - start)
                speeds.append(speed)
                median, slow = np.quantile(waits, [0.5, 0.95])
                print(f"| {clients} | {speed:.1f} | {speed / speeds[0]:.2f} | {median:.2f} s | {slow:.2f} s |")
        finally:
            server.terminate()


if __name__ == "__main__":
    main()
