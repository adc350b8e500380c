"""A fork server for local jobs, whose imports would otherwise take longer than scoring a small image.

The server imports the steps and forks the workers. A worker runs one job at a time, so a crash affects only that job.
After a small scoring job has succeeded, the worker takes another, with its model still loaded.

The rules do not depend on the pool. Their command, `steps/__main__.py`, is its client if `enable_pool` has set the
environment variables, and otherwise runs the step itself.
"""

import atexit
import importlib
import logging
import marshal
import os
import resource
import selectors
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NoReturn

from countihc.steps.runner import SCORING_RULES, SCRIPT_PATH, load_command, run_command

# The scoring steps import these lazily. Arrow imports pandas to create its first array.
PRELOAD_MODULES = (
    "pandas",
    "pyarrow.parquet",
    "onnxruntime",
    "countihc.slides.backends.openslide",
    "countihc.slides.backends.tiff",
)
MAX_WORKER_RSS_MB = 400  # A larger worker exits after its job, to release its memory.
MAX_SOCKET_PATH_BYTES = 100
# A fork copies no threads, so the server must start no thread pool. Each step creates its own.
SINGLE_THREAD_ENVIRONMENT = {"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}
# Imports the package in the directory `argv[1]`, and leaves the search order of all other packages as it is.
SERVER_SCRIPT = """import sys
sys.path.insert(0, sys.argv[1])
import countihc
sys.path.append(sys.path.pop(0))
from countihc.orchestration.worker_pool import serve_jobs
serve_jobs(int(sys.argv[2]), int(sys.argv[3]), sys.argv[4:])"""

logger = logging.getLogger(__name__)
_socket_path: str | None = None


def _run_step(arguments: list[str]) -> int:
    """Run the step of `arguments`, and return the status that a separate process would have."""
    sys.argv = [str(SCRIPT_PATH), *arguments]
    try:
        return run_command(arguments)
    except SystemExit as system_exit:
        if isinstance(system_exit.code, str):
            logger.error(system_exit.code)
        return system_exit.code if isinstance(system_exit.code, int) else 1
    except Exception:  # noqa: BLE001
        traceback.print_exc()
        return 1


def _run_job(client: socket.socket) -> tuple[str, int]:
    """Run the job of `client` with its streams, working directory and environment. Return its rule and status."""
    has_finished = threading.Event()

    def exit_if_client_is_killed() -> None:
        with client, suppress(ConnectionError):
            client.recv(1)
        if not has_finished.is_set():
            os._exit(1)

    worker_descriptors = [os.dup(1), os.dup(2)]
    _redirect_output(socket.recv_fds(client, 1, 2)[1])
    with client.makefile("rb") as request:
        arguments, working_directory, environment = marshal.load(request)
    os.chdir(working_directory)
    os.environb.update(environment)
    if torch := sys.modules.get("torch"):  # Torch reads this variable only on import.
        torch.set_num_threads(int(os.environ["OMP_NUM_THREADS"]))
    threading.Thread(target=exit_if_client_is_killed, daemon=True).start()
    status = _run_step(arguments)
    _redirect_output(worker_descriptors)
    has_finished.set()
    return arguments[0], status


def _redirect_output(descriptors: list[int]) -> None:
    """Move the two `descriptors` to stdout and stderr."""
    sys.stdout.flush()
    sys.stderr.flush()
    for target, descriptor in enumerate(descriptors, start=1):
        os.dup2(descriptor, target)
        os.close(descriptor)


def _run_worker(server: socket.socket) -> None:
    """Run the jobs that `server` sends, and notify it after each that this worker is idle."""
    while descriptors := socket.recv_fds(server, 1, 1)[1]:
        with socket.socket(fileno=descriptors[0]) as client:
            rule, status = _run_job(client.dup())
            is_small = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss < MAX_WORKER_RSS_MB * 1024
            is_reusable = not status and is_small and rule in SCORING_RULES
            if is_reusable:
                server.sendall(b".")
            client.sendall(bytes([status]))
        if not is_reusable:
            return


def _fork_worker(sockets_to_close: list[socket.socket]) -> socket.socket:
    """Return the socket to a new worker, which closes its copies of `sockets_to_close`."""
    server_end, worker_end = socket.socketpair()
    with worker_end:
        if not os.fork():
            try:
                for inherited in (server_end, *sockets_to_close):
                    inherited.close()
                _run_worker(worker_end)
            finally:
                os._exit(0)
    return server_end


def preload_steps(rules: Collection[str]) -> None:
    """Do the imports and the initialisation that each worker would repeat for its first job of `rules`."""
    for rule in rules:
        with suppress(ImportError):  # The job will fail with the same error, in its own log.
            load_command(rule)
    if set(SCORING_RULES).isdisjoint(rules):
        return
    from countihc.io.manifest import JobSignature, Manifest, get_software_versions
    from countihc.models.card import ModelCard
    from countihc.records.slide_record import LIBRARIES, SlideRecord

    for name in PRELOAD_MODULES:
        importlib.import_module(name)
    for model in (ModelCard, JobSignature, Manifest, SlideRecord):
        model.model_rebuild()
    get_software_versions(LIBRARIES)


def serve_jobs(listener_fd: int, shutdown_fd: int, rules: Collection[str]) -> NoReturn:
    """Preload `rules`, and pass each client of `listener_fd` to an idle worker until the pipe `shutdown_fd` closes."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    preload_steps(rules)
    listener = socket.socket(fileno=listener_fd)
    workers, idle_workers = list[socket.socket](), list[socket.socket]()
    selector = selectors.PollSelector()
    for source in (listener, shutdown_fd):
        selector.register(source, selectors.EVENT_READ)
    while shutdown_fd not in (ready := [key.fileobj for key, _ in selector.select()]):
        for worker in [worker for worker in workers if worker in ready]:
            if _receive_idle_signal(worker):
                idle_workers.append(worker)
            else:
                idle_workers = [other for other in idle_workers if other is not worker]
                workers.remove(worker)
                selector.unregister(worker)
                worker.close()
        if listener in ready:
            # If the worker has just been killed, the job fails as it would have a moment later.
            with listener.accept()[0] as client, suppress(ConnectionError):
                if not idle_workers:
                    new_worker = _fork_worker([listener, client, *workers])
                    idle_workers.append(new_worker)
                    workers.append(new_worker)
                    selector.register(new_worker, selectors.EVENT_READ)
                socket.send_fds(idle_workers.pop(), [b"."], [client.fileno()])
        _reap_workers(os.WNOHANG)
    for worker in workers:
        worker.close()
    _reap_workers(0)
    os._exit(0)  # The interpreter's teardown would take a third of a second.


def _receive_idle_signal(worker: socket.socket) -> bool:
    """Return True if `worker` reports that it is idle, and False if it has exited."""
    try:
        return bool(worker.recv(1))
    except ConnectionError:
        return False


def _reap_workers(wait_options: int) -> None:
    with suppress(ChildProcessError):
        while os.waitpid(-1, wait_options)[0]:
            pass


def _spawn_server(listener_fd: int, shutdown_fd: int, rules: Collection[str]) -> Callable[[], object]:
    """Start the server in a new interpreter, and return a function that waits for it."""
    arguments = [str(Path(__file__).parents[2]), str(listener_fd), str(shutdown_fd), *sorted(rules)]
    return subprocess.Popen(
        [sys.executable, "-P", "-c", SERVER_SCRIPT, *arguments],
        pass_fds=[listener_fd, shutdown_fd],
        env=os.environ | SINGLE_THREAD_ENVIRONMENT,
    ).wait


def _fork_server(
    listener_fd: int, shutdown_fd: int, rules: Collection[str], *, fd_to_close: int
) -> Callable[[], object]:
    """Start the server as a fork of this process, and return a function that waits for it."""
    if not (server_pid := os.fork()):
        try:
            os.close(fd_to_close)
            serve_jobs(listener_fd, shutdown_fd, rules)
        except Exception:  # noqa: BLE001
            traceback.print_exc()
        finally:
            os._exit(1)
    return partial(os.waitpid, server_pid, 0)


def start_server(rules: Collection[str] = SCORING_RULES, *, use_fork: bool = False) -> str | None:
    """Return the path of the server's socket, which only this user can open, or None if there can be no server.

    The first call starts the server, which preloads `rules` and runs until this process exits. `use_fork` reuses this
    process's imports, and is safe only if it has no threads.
    """
    global _socket_path
    if _socket_path or sys.platform != "linux":
        return _socket_path
    directory = tempfile.TemporaryDirectory(prefix="countihc-")
    atexit.register(directory.cleanup)
    if len(os.fsencode(path := f"{directory.name}/socket")) > MAX_SOCKET_PATH_BYTES:
        return None
    read_fd, write_fd = os.pipe()
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(path)
        listener.listen(socket.SOMAXCONN)
        create_server = partial(_fork_server, fd_to_close=write_fd) if use_fork else _spawn_server
        atexit.register(create_server(listener.fileno(), read_fd, rules))
    os.close(read_fd)
    atexit.register(os.close, write_fd)
    _socket_path = path
    return path


def enable_pool(rules: Collection[str]) -> None:
    """Start the server if necessary, and make the jobs of `rules` that this process starts run in its workers."""
    if path := start_server(rules):
        os.environ["COUNTIHC_POOL_SOCKET"] = path
        os.environ["COUNTIHC_POOL_RULES"] = " ".join(rules)
