"""A Leica SCN file, whose scanned bounds lie inside a larger canvas."""

import numpy as np
import tifffile

from countihc.slides.reader import open_slide

NM_PER_PIXEL = 500


def format_image_xml(*, size, view, offset, page):
    (width, height), (x, y) = (NM_PER_PIXEL * np.array(pair) for pair in (view, offset))
    sizes = f'sizeX="{size[0]}" sizeY="{size[1]}"'
    return (
        '<image><creationDate>2027-01-01T00:00:00Z</creationDate><device model="SCN400" version="1"/>'
        f'<pixels {sizes}><dimension {sizes} r="0" ifd="{page}"/></pixels>'
        f'<view sizeX="{width}" sizeY="{height}" offsetX="{x}" offsetY="{y}"/>'
        "<scanSettings><objectiveSettings><objective>20</objective></objectiveSettings><illuminationSettings>"
        "<numericalAperture>0.4</numericalAperture><illuminationSource>brightfield</illuminationSource>"
        "</illuminationSettings></scanSettings></image>"
    )


def test_scanned_bounds(tmp_path):
    description = (
        '<?xml version="1.0"?><scn xmlns="http://www.leica-microsystems.com/scn/2010/10/01">'
        f'<collection sizeX="{2000 * NM_PER_PIXEL}" sizeY="{1000 * NM_PER_PIXEL}">'
        "<barcode>MA==</barcode>"
        + format_image_xml(size=(200, 100), view=(2000, 1000), offset=(0, 0), page=0)
        + format_image_xml(size=(512, 256), view=(512, 256), offset=(500, 300), page=1)
        + "</collection></scn>"
    )
    with tifffile.TiffWriter(tmp_path / "slide.scn", bigtiff=True) as tiff:
        for shape, text in (((100, 200, 3), description), ((256, 512, 3), None)):
            tiff.write(np.full(shape, 230, np.uint8), tile=(256, 256), description=text, metadata=None)
    with open_slide(tmp_path / "slide.scn", mpp=0.5) as slide:
        assert (slide.source.origin, slide.source.bounds_size) == ((500, 300), (512, 256))
