"""`countihc view`: the HTTP server for one cohort, on the loopback interface."""

import secrets
import signal
import socket
import tempfile
import threading
import webbrowser
from contextlib import suppress
from importlib import import_module
from pathlib import Path

import cv2
import uvicorn

from countihc.errors import InputError
from countihc.viewer.auth import TokenAuthMiddleware
from countihc.viewer.cohort import Cohort
from countihc.viewer.routes import make_app
from countihc.viewer.updater import Updater

HOST = "127.0.0.1"


def _create_listener(port: int) -> socket.socket:
    try:
        listener = socket.create_server((HOST, port))
    except OSError as error:
        raise InputError(f"Port {port} cannot be used ({error.strerror}): give another --port, or none.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _open_browser(url: str, temporary_directory: Path) -> None:
    """Open `url` through a redirect file, since other local users can read a browser's command line."""
    redirect_page = temporary_directory / "open.html"
    redirect_page.write_text(f'<!doctype html><meta http-equiv="refresh" content="0; url={url}">', encoding="utf-8")
    threading.Thread(target=webbrowser.open, args=[redirect_page.as_uri()], daemon=True).start()


def serve(output_directory: Path, *, port: int, opens_browser: bool, update_command: list[str]) -> None:
    """Serve `output_directory` on `port` until interrupted.

    With `open_browser`, open the page. `update_command` is the argv that updates the tables after edits.
    """
    cv2.setNumThreads(0)
    updater, token = Updater(update_command), secrets.token_urlsafe(24)
    cohort = Cohort(output_directory, updater)
    cohort.read_run()  # Report a corrupt run plan at startup, not on every request.
    app = TokenAuthMiddleware(make_app(cohort, prefix=f"/{token}"), token=token)
    server = uvicorn.Server(uvicorn.Config(app, log_level="warning", lifespan="off", ws="none", proxy_headers=False))
    with _create_listener(port) as listener, tempfile.TemporaryDirectory(prefix="countihc-") as temporary_directory:
        url = f"http://{HOST}:{listener.getsockname()[1]}/{token}/"
        print(f"Viewer: {url}\nWhoever has this address can see and change the results. Stop with Ctrl-C.", flush=True)
        if opens_browser:
            _open_browser(url, Path(temporary_directory))
        threading.Thread(target=cohort.update_if_stale, daemon=True).start()
        # Arrow imports pandas lazily, which would double the time to open the first slide.
        threading.Thread(target=import_module, args=["pandas"], daemon=True).start()
        # uvicorn re-raises the signal after shutdown.
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        with suppress(KeyboardInterrupt):
            server.run([listener])
    updater.wait_until_current()
