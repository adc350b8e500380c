import sys

from helpers import run_process
from slide_files import OTHER, downsample_image, write_dicom

from countihc.slides.discovery import find_slides
from countihc.slides.formats import get_slide_name, list_companion_files


def create_files(directory, names):
    for name in names.split():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).touch()


def list_slides(directory, skip=lambda path: False):
    return [str(path.relative_to(directory)) for path in find_slides(directory, skip=skip)]


def test_formats_and_data_files(tmp_path):
    slides = "a.SVS b.avs c.tf2 d.ome.tif e.mrxs f.vsi g.vms g2.jpg h.czi i.dcm sub/j.png"
    create_files(
        tmp_path, slides + " e/Slidedat.ini e/x.jpg _f_/stack1/frame_t.ets _f_/stack1/blob.tif g(1,0).jpg g.opt"
    )
    create_files(tmp_path, "lost/Slidedat.ini lost/x.jpg ._a.svs notes.txt README __MACOSX/a.svs g.jpg m.jpg n.jpg")
    keys = {"ImageFile": "g.jpg", "ImageFile(1,0)": "g(1,0).jpg", "MapFile": "m.jpg", "MacroImage": "n.jpg"}
    (tmp_path / "g.vms").write_text("".join(f"{key}={name}\r\n" for key, name in keys.items()))
    assert list_slides(tmp_path) == slides.split()
    assert [file.name for file in list_companion_files(tmp_path / "g.vms")] == ["g(1,0).jpg", "g.jpg", "m.jpg"]


def test_associated_images_excluded(tmp_path):
    associated_images = (
        "x_macro.jpg x_thumbnail.jpg x-Label.tif x.svs.thumb.png x.jpg x_overview.png label_x.png xlabel.jpg"
    )
    create_files(tmp_path, associated_images + " macro.tif elsewhere_label.png x_label_image.jpg thumbnails/y.png")
    slides = "labels/z.svs macrophages.jpg node_macro.tif node_macro_met.jpg overview-ink.jpg x.svs x_2.jpg y_label.svs"
    create_files(tmp_path, slides)
    assert list_slides(tmp_path) == slides.split()


def test_dicom_series_grouping(tmp_path):
    write_dicom(tmp_path / "1.2.3", downsample_image(OTHER, 2), mpp=1)
    write_dicom(tmp_path / "1.2.4", OTHER)
    write_dicom(tmp_path / "label.dcm", OTHER[:128, :128], kind="LABEL")
    write_dicom(tmp_path / "IM0001", OTHER, series="2.25.2")
    write_dicom(tmp_path / "overview.dcm", OTHER[:128, :128], series="2.25.3", kind="OVERVIEW")
    assert list_slides(tmp_path) == ["1.2.4", "IM0001"]
    assert list_companion_files(tmp_path / "1.2.4") == [tmp_path / "1.2.3"]
    assert list_companion_files(tmp_path / "IM0001") == []
    assert get_slide_name(tmp_path / "1.2.4") == "1.2.4"


def test_skip_and_symlink_loop(tmp_path):
    create_files(tmp_path, "a.svs b.svs out/c.svs run/.snakemake/x run/slides.parquet run/tile.json run/d.svs")
    (tmp_path / "run/up").symlink_to(tmp_path)
    assert list_slides(tmp_path, lambda path: path.name in ("out", "b.svs")) == ["a.svs", "run/d.svs"]


def test_no_image_library_imported():
    image_libraries = "{'numpy', 'cv2', 'openslide', 'pydicom'}"
    assert (
        run_process(
            sys.executable, "-c", f"import sys, countihc.slides.discovery; print({image_libraries} & set(sys.modules))"
        )
        == "set()\n"
    )
