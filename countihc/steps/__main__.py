"""The command of every rule: `python -m countihc.steps RULE --option VALUE...`.

The rules start this file as `python -I -S __main__.py`, which takes a few milliseconds. It passes the command to the
run's worker pool if there is one, and otherwise restarts with the site packages and runs the step itself.
Only built-in modules are imported before that, because `os` and `socket` would double the start-up time of each job.
"""

import _socket
import marshal
import posix
import sys


def run_in_pool(arguments: list[str]) -> int | None:
    """Run `arguments` in `orchestration.worker_pool`. Return the exit status, or None if no pool accepts the rule."""
    if not arguments or arguments[0].encode() not in posix.environ.get(b"COUNTIHC_POOL_RULES", b"").split():
        return None
    connection = _socket.socket(_socket.AF_UNIX)
    try:
        connection.connect(posix.environ[b"COUNTIHC_POOL_SOCKET"])
    except OSError:
        return None
    descriptors = b"".join(descriptor.to_bytes(4, sys.byteorder) for descriptor in (1, 2))
    connection.sendmsg([b"."], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, descriptors)])
    connection.sendall(marshal.dumps((arguments, posix.getcwd(), posix.environ)))
    return (connection.recv(1) or b"\1")[0]


def run_in_process(arguments: list[str]) -> int:
    """Run `arguments` with the package that contains this file, and return the exit status."""
    import os
    from pathlib import Path

    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # Each step creates its own threads.
    # The package's parent directory ends up last, so that a conda environment's libraries take precedence over it.
    sys.path.insert(0, str(Path(__file__).parents[2]))
    __import__("countihc")
    sys.path.append(sys.path.pop(0))
    from countihc.steps.runner import run_command

    return run_command(arguments)


if __name__ == "__main__":
    if not sys.flags.no_site:
        sys.exit(run_in_process(sys.argv[1:]))
    if (status := run_in_pool(sys.argv[1:])) is not None:
        posix._exit(status)
    posix.execv(sys.executable, [sys.executable, "-P", *sys.argv])
