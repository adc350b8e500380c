"""Rule `fields`: crop the fields that the report shows, and export to QuPath."""

from pathlib import Path

from countihc.io.manifest import JobSignature
from countihc.report.fields import write_slide_exports


def run_fields(
    *,
    slide: Path | None,
    content_hash: str | None,
    mpp: float | None,
    origin: str,
    qupath_cells: str,
    export_name: str,
    directory: Path,
    threads: int,
    job: JobSignature,
) -> None:
    """Write the preview and the QuPath file `export_name` to `directory`. `slide` is None if it is unavailable."""
    write_slide_exports(
        path=slide,
        fingerprint=content_hash,
        mpp=mpp,
        origin=origin,
        qupath_cells=qupath_cells,
        export_name=export_name,
        slide_directory=directory,
        threads=threads,
        job=job,
    )
