"""Starting a handler process. It then waits for its setup, so it can be started before its run is known."""

import os
import socket
import subprocess
from collections.abc import Mapping
from typing import NamedTuple

from shardfleet.host import processes
from shardfleet.spec.compat import module_command


class StartedHandler(NamedTuple):
    process: "subprocess.Popen[bytes]"
    socket: socket.socket
    signals: tuple[int, int]  # a pipe, on which it tells of the signals that it gets
    log: int  # all that it prints


def start_handler(
    owner: str,
    variables: Mapping[str, str | None],
    title: str,
    *,
    for_rows: bool = False,
    environment: str | None = None,
) -> StartedHandler:
    """`title` is for lists of processes. One that is started `for_rows` does their imports while it waits.

    `environment` is a virtual environment's folder, for the handler and the programs that it starts.
    """
    merged = {**os.environ, **variables, processes.OWNER_VARIABLE: owner, "PYTHONUNBUFFERED": "1"}
    python = None
    if environment:
        python = f"{environment}/bin/python"
        merged |= {
            "VIRTUAL_ENV": environment,
            "PATH": os.pathsep.join([f"{environment}/bin", *os.get_exec_path()]),
        }
    ours, theirs = socket.socketpair()
    signals = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    log_in, log_out = os.pipe()
    passed = [theirs.fileno(), signals[1]]
    with theirs:
        process = subprocess.Popen(
            [*module_command("shardfleet.handler", python), *map(str, passed), title, *["rows"] * for_rows],
            stdin=subprocess.DEVNULL,
            stdout=log_out,
            stderr=log_out,
            pass_fds=passed,
            env={name: value for name, value in merged.items() if value is not None},
            start_new_session=True,
        )
    processes.mark(process.pid, owner)  # it starts nothing before it has its setup
    os.close(log_out)
    return StartedHandler(process, ours, signals, log_in)
