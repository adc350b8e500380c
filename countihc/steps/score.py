"""Rule `score`: write a slide's counts, cells and density maps. It reads no pixels."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import cv2

from countihc.detection.density import write_density
from countihc.detection.intensity import make_cells_table
from countihc.detection.nuclei import Nuclei, make_nuclei_table, write_nuclei
from countihc.errors import SlideError
from countihc.io.files import read_json, write_atomically
from countihc.io.manifest import JobSignature
from countihc.records.slide_record import (
    CELLS_FILENAME,
    DENSITY_DIRECTORY_NAME,
    DENSITY_STORE_NAME,
    NUCLEI_FILENAME,
    read_record,
    write_record,
)
from countihc.review.corrections import Corrections
from countihc.review.parameters import ScoringParameters
from countihc.scoring.scorer import RegionFiles, Scorer


def run_score(
    *,
    regions: Path | None,
    core_map: Path | None,
    copies: dict[str, Path],
    hashes: dict[str, str | None],
    corrections: Path | None,
    method: ScoringParameters,
    directory: Path,
    job: JobSignature,
    threads: int = 1,
) -> None:
    """Write the scored area's nuclei, cells and density maps to `directory`; empty ones after an error.

    `copies` holds the run's copies of `regions` and `core_map`, and `hashes` their SHA-256.
    """
    cv2.setNumThreads(0)
    record, scored_nuclei = read_record(directory, "infer"), Nuclei.join([])
    image, inference = record.image, record.inference
    classes = inference.classes if inference else ["none"]
    with write_atomically(directory / DENSITY_DIRECTORY_NAME) as density, ThreadPoolExecutor(threads) as pool:
        density.mkdir()
        summary_future, write_futures = None, []
        if image and inference:
            scorer = Scorer(
                directory, record, method, RegionFiles({"regions": regions, "core_map": core_map}, copies, hashes)
            )
            try:
                counts = scorer.count_slide(Corrections.model_validate(read_json(corrections) if corrections else {}))
            except SlideError as error:
                record = record.with_error(error)
            else:
                scored_nuclei, cells = counts.partition.nuclei, replace(counts.nuclei, measures={}).cells
                write_futures.append(
                    pool.submit(write_density, density / DENSITY_STORE_NAME, cells, image, inference, threads=threads)
                )
                summary_future = pool.submit(scorer.complete_metadata, counts)
        write_futures.append(
            pool.submit(
                write_nuclei,
                directory / NUCLEI_FILENAME,
                scored_nuclei,
                lambda chunk: make_nuclei_table(chunk, classes),
            )
        )
        write_futures.append(
            pool.submit(
                write_nuclei,
                directory / CELLS_FILENAME,
                scored_nuclei,
                lambda chunk: make_cells_table(chunk.cells, classes),
            )
        )
        for future in write_futures:
            future.result()
    write_record(
        record.with_parts(scored=summary_future.result()) if summary_future else record,
        directory,
        step="score",
        job=job,
    )
