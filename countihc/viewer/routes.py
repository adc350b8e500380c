"""The viewer's HTTP routes. No file path comes from a request: slides are looked up by slug in the run plan."""

from collections.abc import Awaitable, Callable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import FileResponse, JSONResponse, Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles

from countihc.datasets.review_export import LabelSource, export_labels
from countihc.errors import InputError, SlideError
from countihc.qc.messages import adapt_reason_to_viewer
from countihc.records.slide_record import OVERVIEW
from countihc.report.maps import heat_map
from countihc.report.page import ASSETS as REPORT_ASSETS
from countihc.scoring.scorer import Tally
from countihc.viewer import tiles
from countihc.viewer.cohort import Cohort, UnknownSlideError
from countihc.viewer.conflicts import ConflictError
from countihc.viewer.edit_requests import EditRequest, parse_edit_request
from countihc.viewer.editing import apply_edit_request, hold_lock
from countihc.viewer.session import SlideSession
from countihc.viewer.state import build_metadata, build_state

ASSETS_DIRECTORY = Path(__file__).parent / "assets"
MAX_NUCLEI_TO_FINISH = 300_000  # Above this, a response has only counts, and the page requests the rest.


class NotFoundError(InputError):
    """A slide has no image or nuclei at the requested URL."""


def _make_error_handler(status_code: int) -> Callable[[Request, Exception], Awaitable[Response]]:
    async def handle_error(_: Request, error: Exception) -> Response:
        confirmation = error.confirmation if isinstance(error, ConflictError) else None
        return JSONResponse({"error": adapt_reason_to_viewer(str(error)), "confirmation": confirmation}, status_code)

    return handle_error


class Routes:
    """The route handlers. Those that are not `async` run in a thread pool."""

    def __init__(self, cohort: Cohort) -> None:
        self.cohort = cohort

    def _get_session(self, request: Request) -> SlideSession:
        return self.cohort.get_session(request.path_params["slug"])

    def _get_counts(self, session: SlideSession) -> Tally:
        if not (counts := session.get_latest_outcome().counts):
            raise NotFoundError("The slide has no counts.")
        return counts

    def _parse_tile(self, request: Request, session: SlideSession) -> tiles.Tile:
        tile = tiles.Tile(*(request.path_params[name] for name in ("level", "column", "row")))
        image, side_px = session.record.image, tiles.TILE_PX << min(tile.level, tiles.MAX_LEVEL)
        if (
            not image
            or tile.level > tiles.MAX_LEVEL
            or tile.column * side_px >= image.width
            or tile.row * side_px >= image.height
        ):
            raise NotFoundError("There is no such tile.")
        return tile

    def _build_state(self, session: SlideSession, *, finish: bool) -> dict[str, Any]:
        revision, snapshot = session.compute_revision(), session.read_snapshot()
        result = session.build_result(snapshot, finish=finish or session.loaded_nucleus_count < MAX_NUCLEI_TO_FINISH)
        payload = build_state(session, snapshot, result, revision=revision)
        if payload["is_finished"] and self.cohort.updater.state != "current":
            self.cohort.live_rows[session.slug] = payload["row"]
        return payload

    def get_page(self, _: Request) -> Response:
        return FileResponse(ASSETS_DIRECTORY / "index.html")

    def get_worklist(self, _: Request) -> Response:
        return JSONResponse(self.cohort.get_worklist())

    def get_status(self, request: Request) -> Response:
        """Return the status that the page polls to detect other reviewers' edits and new runs."""
        self.cohort.read_run()
        slug = request.query_params.get("slide")
        status = self.cohort.get_status()
        revision = slug and self.cohort.get_session(slug).compute_revision()
        return JSONResponse(status | {"revision": revision})

    def get_metadata(self, request: Request) -> Response:
        return JSONResponse(build_metadata(self._get_session(request)))

    def get_result(self, request: Request) -> Response:
        return JSONResponse(self._build_state(self._get_session(request), finish="finish" in request.query_params))

    def _store_edit(self, request: Request, edit_request: EditRequest) -> Response:
        self.cohort.read_run()  # An edit is validated against the latest run plan.
        session = self._get_session(request)
        response = apply_edit_request(edit_request, cohort=self.cohort, session=session)
        self.cohort.updater.request_update()
        return JSONResponse(self._build_state(session, finish=False) | asdict(response))

    async def post_edit(self, request: Request) -> Response:
        return await run_in_threadpool(self._store_edit, request, parse_edit_request(await request.body()))

    def get_overview(self, request: Request) -> Response:
        session = self._get_session(request)
        if not session.record.tissue:
            raise NotFoundError("The slide has no overview.")
        return Response((session.directory / OVERVIEW).read_bytes(), media_type="image/jpeg")

    def get_image_tile(self, request: Request) -> Response:
        session = self._get_session(request)
        tile, file = self._parse_tile(request, session), session.get_file()
        if not file or tile.level > tiles.get_coarsest_level(file):
            raise NotFoundError("The slide's file is away, or has no such level.")
        return Response(tiles.render_image_tile(file, tile), media_type="image/jpeg")

    def get_mask_tile(self, request: Request) -> Response:
        session = self._get_session(request)
        self._get_counts(session)
        is_artefacts = request.query_params.get("show") == "artefacts"
        png = tiles.render_mask_tile(session.scorer.mask, self._parse_tile(request, session), artefacts=is_artefacts)
        return Response(png, media_type="image/png")

    def get_cell_tile(self, request: Request) -> Response:
        session = self._get_session(request)
        tile, counts = self._parse_tile(request, session), self._get_counts(session)
        if tile.level and tile.downsample * session.scorer.image.mpp > tiles.MAX_CELL_LAYER_MPP:
            raise NotFoundError("Cells show only from nearer.")
        return JSONResponse(tiles.build_cell_tile(counts, tile))

    def get_heat_map(self, request: Request) -> Response:
        session = self._get_session(request)
        cells, scorer = replace(self._get_counts(session).division.nuclei, measures={}).cells, session.scorer
        return JSONResponse(heat_map(cells, scorer.mask, scorer.tissue, mpp=scorer.image.mpp))

    def get_map_template(self, request: Request) -> Response:
        if not (template_csv := self._get_counts(self._get_session(request)).scored.map_template):
            raise NotFoundError("The slide needs no map.")
        return Response(template_csv, media_type="text/csv", headers={"Content-Disposition": "attachment"})

    def post_label_export(self, _: Request) -> Response:
        def get_source(slug: str) -> LabelSource:
            session = self.cohort.get_session(slug)
            snapshot = session.read_snapshot()
            return LabelSource(snapshot.review, snapshot.outcome.counts, session.open_file)

        with hold_lock(self.cohort.output_directory, "labels"):
            export = export_labels(self.cohort.output_directory, self.cohort.read_run(), get_source=get_source)
        return JSONResponse({"sheets": [str(path) for path in export.sheets], "omissions": export.omissions})


def make_app(cohort: Cohort, *, prefix: str) -> Starlette:
    """Return the app for `cohort`, with all routes under `prefix`."""
    routes, tile_path = Routes(cohort), "{level:int}/{column:int}/{row:int}"
    slide_routes = [
        Route("/metadata", routes.get_metadata),
        Route("/result", routes.get_result),
        Route("/edits", routes.post_edit, methods=["POST"]),
        Route("/overview", routes.get_overview),
        Route("/heat", routes.get_heat_map),
        Route("/core_map.csv", routes.get_map_template),
        Route(f"/image/{tile_path}", routes.get_image_tile),
        Route(f"/mask/{tile_path}", routes.get_mask_tile),
        Route(f"/cells/{tile_path}", routes.get_cell_tile),
    ]
    app_routes = [
        Route("/", routes.get_page),
        Route("/worklist", routes.get_worklist),
        Route("/status", routes.get_status),
        Route("/labels", routes.post_label_export, methods=["POST"]),
        Mount("/slides/{slug}", routes=slide_routes),
        Mount("/assets", StaticFiles(directory=ASSETS_DIRECTORY)),
        Mount("/shared", StaticFiles(directory=REPORT_ASSETS)),
    ]
    status_codes = {
        UnknownSlideError: 404,
        NotFoundError: 404,
        ConflictError: 409,
        InputError: 400,
        SlideError: 422,
        OSError: 507,
    }
    handlers = {error: _make_error_handler(status_code) for error, status_code in status_codes.items()}
    return Starlette(routes=[Mount(prefix, routes=app_routes)], exception_handlers=handlers)
