"""Where the processes that a test has started can be reached."""

import contextlib

import psutil


def listeners(pid):
    """The listening TCP sockets and the bound UDP sockets of a process and its descendants."""
    found = set()
    for process in [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]:
        with contextlib.suppress(psutil.NoSuchProcess):
            found |= {connection.laddr for connection in process.net_connections() if not connection.raddr}
    return {(host.removeprefix("::ffff:"), port) for host, port in found}
