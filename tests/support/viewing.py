"""Drivers for a running viewer's HTTP API, and for its page through real keyboard and mouse events."""

import json
import socket
import subprocess
import sys
import threading
import time
import urllib.error
import urllib.request
from itertools import product
from pathlib import Path
from urllib.parse import urlencode

import uvicorn
from helpers import table
from playwright.sync_api import expect
from scipy.spatial import KDTree

from countihc.datasets.field import Kind
from countihc.datasets.fields import marked_points, open_image
from countihc.datasets.sheet import read_labels
from countihc.viewer.auth import TokenAuthMiddleware
from countihc.viewer.cohort import Cohort
from countihc.viewer.routes import make_app
from countihc.viewer.updater import Updater

expect.set_options(timeout=30_000)


def type_into(field, text):
    """Replace the text of `field` with `text`, by a click and key presses."""
    field.click()
    field.page.keyboard.press("Control+a")
    field.page.keyboard.press("Backspace")
    field.page.keyboard.type(text)


def choose_option(menu, value):
    """Open the `select` element `menu` with the mouse, and go to the option that has `value` with the keys."""
    menu.click()
    values = [option.get_attribute("value") for option in menu.locator("option").all()]
    for key in ("Home", *["ArrowDown"] * values.index(value), "Enter"):
        menu.page.keyboard.press(key)


class ViewerProcess:
    """`countihc view` in a subprocess, with a client for its routes."""

    def __init__(self, output_directory):
        self.output_directory = output_directory
        command = [sys.executable, "-m", "countihc", "view", str(output_directory), "--no-browser"]
        self.process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
        self.url = self.process.stdout.readline().split()[1]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.terminate()
        self.process.communicate(timeout=200)

    def fetch(self, path, body=None, **headers):
        """Return the status and body of a response. `path` is relative to the viewer's URL, or is a full URL."""
        url = path if path.startswith("http") else self.url + path
        request = urllib.request.Request(url, None if body is None else json.dumps(body).encode(), headers)
        try:
            response = urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request)
        except urllib.error.HTTPError as error_response:
            response = error_response
        with response:
            is_json = "json" in response.headers["content-type"]
            return response.status, json.load(response) if is_json else response.read()

    def post_edit(self, slug, reviewer="Ann", *, seen_state=None, confirmation=None, **edit):
        """Return the status and body of the response to `edit`. `seen_state` is what the page displayed."""
        edit_request = {"reviewer": reviewer, "edit": edit}
        if seen_state:
            edit_request["seen_event_ids"] = [event["id"] for event in seen_state["events"]]
        if confirmation:
            edit_request["confirmation"] = confirmation
        return self.fetch(f"slides/{slug}/edits", edit_request)

    def store_edit(self, slug, reviewer="Ann", **edit):
        """Return the state after `edit`, which has to be stored with no warning."""
        status, state = self.post_edit(slug, reviewer, **edit)
        assert status == 200, state
        return state

    def get_state(self, slug):
        return self.fetch(f"slides/{slug}/result")[1]

    def sign(self, slug, reviewer="Ann", verdict="accept", **fields):
        code = self.get_state(slug)["code"]
        return self.store_edit(slug, reviewer, kind="decide", verdict=verdict, code=code, **fields)

    def get_dots(self, slug):
        """Return the (x, y, class index) of each dot on the level-0 tiles of a slide, in order."""
        image, dots = self.fetch(f"slides/{slug}/metadata")[1]["image"], []
        for left, top in product(range(0, image["width"], 512), range(0, image["height"], 512)):
            tile = self.fetch(f"slides/{slug}/cells/0/{left // 512}/{top // 512}")[1]
            for x, y, class_index in zip(tile["x"], tile["y"], tile["classes"], strict=True):
                if 0 <= x < 5120 and 0 <= y < 5120:
                    dots.append((left + x / 10, top + y / 10, class_index))
        return sorted(dots)

    def wait_for_table(self, name="slides", index="slide_id"):
        """Wait for the workflow, and return one of its tables."""
        for _ in range(2000):
            if (status := self.fetch("status")[1])["tables"] != "updating":
                break
            time.sleep(0.1)
        assert status["tables"] == "current", status
        return table(self.output_directory, name, index)


class PendingUpdater(Updater):
    """An updater whose run never starts, so that the viewer keeps showing its live rows."""

    state = "updating"

    def request_update(self):
        pass


class InProcessViewer(ViewerProcess):
    """The viewer's app in a thread of this process. It runs no workflow."""

    def __init__(self, output_directory):
        self.output_directory, listener = output_directory, socket.create_server(("127.0.0.1", 0))
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        cohort = Cohort(output_directory, PendingUpdater([]))
        app = TokenAuthMiddleware(make_app(cohort, prefix="/token"), token="token")
        self.server = uvicorn.Server(uvicorn.Config(app, log_level="warning", lifespan="off", ws="none"))
        self.url = f"http://127.0.0.1:{listener.getsockname()[1]}/token/"
        self.thread = threading.Thread(target=self.server.run, args=[[listener]])
        self.thread.start()

    def __exit__(self, *_):
        self.server.should_exit = True
        self.thread.join()


def read_exported_dots(sheet):
    """Return the (x, y, class index) of each point of an exported label `sheet`, in its slide's pixels and in order."""
    dots = []
    for row in read_labels(Path(sheet)):
        with open_image(row.image, row.mpp) as image:
            points = marked_points(row, image)
        xy = points.xy + [float(row.columns.get(name, 0)) for name in ("source_x", "source_y")]
        class_indices = [[Kind.POSITIVE, Kind.NEGATIVE, Kind.OTHER].index(kind) for kind in points.kinds]
        dots += zip(*xy.T.tolist(), class_indices, strict=True)
    return sorted(dots)


def assert_same_dots(actual, expected):
    """Assert that two lists of dots match one to one, within the tenth of a pixel to which tiles are rounded."""
    assert len(actual) == len(expected)
    if actual:
        distances, indices = KDTree(actual).query(expected)
        assert distances.max() < 0.1
        assert len(set(indices)) == len(actual)


class ReviewerPage:
    """A page object for the viewer. Coordinates are level-0 pixels of the slide."""

    def __init__(self, page, viewer):
        self.page, self.viewer = page, viewer

    def open(self, slug, *, x, y, zoom):
        self.view = x, y, zoom
        self.page.goto(f"{self.viewer.url}#/?{urlencode({'slide': slug, 'x': x, 'y': y, 'zoom': zoom})}")
        expect(self.page.locator("#result h2")).to_have_text(slug)
        self.wait_until_idle()

    def wait_until_idle(self):
        expect(self.page.locator("#panel")).to_have_attribute("aria-busy", "false")

    def expect_edit(self):
        return self.page.expect_response("**/edits")

    def to_screen_point(self, x, y):
        box, (centre_x, centre_y, zoom) = self.page.locator("#map").bounding_box(), self.view
        map_centre_x, map_centre_y = box["x"] + box["width"] / 2, box["y"] + box["height"] / 2
        return map_centre_x + float(x - centre_x) * 2**zoom, map_centre_y + float(y - centre_y) * 2**zoom

    def press_button(self, name):
        self.page.get_by_role("button", name=name, exact=True).first.click()

    def press_and_save(self, name):
        with self.expect_edit():
            self.press_button(name)
        self.wait_until_idle()

    def press_key_and_save(self, key):
        with self.expect_edit():
            self.page.keyboard.press(key)
        self.wait_until_idle()

    def type_name(self, name):
        type_into(self.page.get_by_label("Reviewer"), name)
        self.page.keyboard.press("Enter")

    def type_number(self, label, text):
        type_into(self.page.get_by_label(label, exact=True), text)
        with self.expect_edit():
            self.page.keyboard.press("Enter")

    def get_menu(self, label):
        return self.page.get_by_role("combobox", name=label, exact=True)

    def choose_and_save(self, label, value):
        with self.expect_edit():
            choose_option(self.get_menu(label), value)
        self.wait_until_idle()

    def click(self, x, y):
        self.page.mouse.click(*self.to_screen_point(x, y))

    def click_and_save(self, x, y):
        with self.expect_edit():
            self.click(x, y)
        self.wait_until_idle()

    def drag(self, *points):
        with self.expect_edit():
            self.page.mouse.move(*self.to_screen_point(*points[0]))
            self.page.mouse.down()
            for point in points[1:]:
                self.page.mouse.move(*self.to_screen_point(*point), steps=2)
            self.page.mouse.up()
        self.wait_until_idle()

    def drag_around(self, left, top, right, bottom):
        self.drag((left, top), (right, top), (right, bottom), (left, bottom))

    def read_metric(self, name):
        return int(self.page.locator(f"dt:text-is('{name}') + dd").inner_text().replace(",", ""))

    def read_counts(self):
        return self.read_metric("Positive"), self.read_metric("Cells")
