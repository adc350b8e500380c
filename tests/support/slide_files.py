"""Writers of small slide files in the vendors' containers, and simulated fields to store in them."""

import struct
from itertools import product

import cv2
import imagecodecs
import numpy as np
import pydicom
import pytest
import tifffile
from pydicom.encaps import encapsulate

from countihc.errors import SlideError
from countihc.simulation import TissueDisc, simulate_slide
from countihc.slides.reader import open_slide

FIELD = simulate_slide((330, 250), [TissueDisc(165, 125, 400, 0.3)]).pixels  # 660 by 500 pixels of 0.5 µm, all tissue.
OTHER = simulate_slide((150, 130), [TissueDisc(75, 65, 400, 0.6)], seed=1).pixels
OME_SIZE = {"PhysicalSizeX": 0.5, "PhysicalSizeY": 0.5}


def read_slide(path, view_mpp=0.5, mpp=None):
    with open_slide(path, mpp=mpp) as slide:
        return slide.view(view_mpp).read_full_image()


def get_slide_error(path, mpp=None):
    with pytest.raises(SlideError) as caught:
        read_slide(path, mpp=mpp)
    return f"{caught.value.status}: {caught.value.reason}"


def compute_mean_difference(actual, expected):
    """Return the mean absolute difference of `actual` and `expected`, excluding the last row and column."""
    height, width = expected.shape[0] - 1, expected.shape[1] - 1
    return np.abs(actual[:height, :width].astype(int) - expected[:height, :width]).mean()


def downsample_image(rgb, downsample):
    height, width = rgb.shape[0] // downsample, rgb.shape[1] // downsample
    return cv2.resize(rgb[: height * downsample, : width * downsample], (width, height), interpolation=cv2.INTER_AREA)


def blur_image(rgb, sigma=2):
    return cv2.GaussianBlur(rgb, (0, 0), sigma)


def convert_to_ycbcr(rgb):
    return cv2.cvtColor(rgb, cv2.COLOR_RGB2YCrCb)[..., [0, 2, 1]].copy()


def pad_image(rgb, side_px):
    return np.pad(rgb, ((0, -rgb.shape[0] % side_px), (0, -rgb.shape[1] % side_px), (0, 0)), constant_values=255)


def split_tiles(rgb, side_px=128):
    """Return the tiles of `rgb`, of `side_px`, by (row, column) in row-major order."""
    rgb = pad_image(rgb, side_px)
    indices = product(range(rgb.shape[0] // side_px), range(rgb.shape[1] // side_px))
    return {
        (row, column): rgb[row * side_px : (row + 1) * side_px, column * side_px : (column + 1) * side_px].copy()
        for row, column in indices
    }


def write_svs(path, planes, *, mpp="0.5", compression="jpeg", is_absent=lambda downsample, row, column: False):
    """Write an SVS to `path`. Each of `planes` maps downsamples to levels. `is_absent` selects the empty tiles."""
    options = {"description": f"Aperio Image Library\nTest|MPP = {mpp}", "photometric": "rgb", "metadata": None}
    with tifffile.TiffWriter(path) as tiff:
        for number, levels in enumerate(planes):
            for downsample, level in levels.items():
                stored = (
                    None if is_absent(downsample, *tile_index) else tile
                    for tile_index, tile in split_tiles(level, 64).items()
                )
                tiff.write(stored, shape=level.shape, dtype="uint8", tile=(64, 64), compression=compression, **options)
                if (number, downsample) == (0, 1):
                    tiff.write(downsample_image(level, 8), **options)
    return path


def write_dicom(path, rgb, *, mpp=0.5, series="2.25.1", photometric="YBR_FULL_422", kind="VOLUME", encode=None):
    """Write `rgb` to `path` as one JPEG level of a whole-slide series."""
    frames = [bytes((encode or imagecodecs.jpeg8_encode)(tile, level=95)) for tile in split_tiles(rgb).values()]
    measures, groups, file = pydicom.Dataset(), pydicom.Dataset(), pydicom.Dataset()
    measures.PixelSpacing = [mpp / 1000] * 2
    groups.PixelMeasuresSequence = [measures]
    file.update(
        {
            "SOPClassUID": pydicom.uid.VLWholeSlideMicroscopyImageStorage,
            "SOPInstanceUID": pydicom.uid.generate_uid(),
            "SeriesInstanceUID": series,
            "ImageType": ["ORIGINAL", "PRIMARY", kind, "NONE"],
            "DimensionOrganizationType": "TILED_FULL",
            "PhotometricInterpretation": photometric,
            "SharedFunctionalGroupsSequence": [groups],
            "NumberOfFrames": len(frames),
            "TotalPixelMatrixRows": rgb.shape[0],
            "TotalPixelMatrixColumns": rgb.shape[1],
            "PixelData": encapsulate(frames),
            **{"Rows": 128, "Columns": 128, "SamplesPerPixel": 3, "PlanarConfiguration": 0},
            **{"BitsAllocated": 8, "BitsStored": 8, "HighBit": 7, "PixelRepresentation": 0},
        }
    )
    file.file_meta = pydicom.dataset.FileMetaDataset()
    file.file_meta.TransferSyntaxUID = pydicom.uid.JPEGBaseline8Bit
    path.parent.mkdir(parents=True, exist_ok=True)
    file.save_as(path, enforce_file_format=True)
    return path


def _pack_czi_segment(name, content):
    return struct.pack("<16sqq", name, len(content), len(content)) + content


def write_czi(path, subblocks):
    """Write uncompressed `subblocks` to `path`: each is its pixels, downsample and coordinates (X, Y, S, Z, C, T)."""
    scaling = "".join(f'<Distance Id="{axis}"><Value>5e-07</Value></Distance>' for axis in "XY")
    xml = f"<ImageDocument><Metadata><Scaling><Items>{scaling}</Items></Scaling></Metadata></ImageDocument>".encode()
    start = 32 + 512
    body = _pack_czi_segment(b"ZISRAWMETADATA", struct.pack("<ii248x", len(xml), 0) + xml)
    entries = []
    for number, (pixels, downsample, coordinates) in enumerate(subblocks):
        stored = {"X": pixels.shape[1], "Y": pixels.shape[0]}
        coordinates = (
            {"X": 0, "Y": 0, "Z": 0, "C": 0, "T": 0, "S": 0} | coordinates | ({"M": number} if downsample == 1 else {})
        )
        pixel_type = {(2, 1): 0, (3, 1): 3, (3, 2): 4}[pixels.ndim, pixels.itemsize]
        entry = struct.pack(
            "<2siqiiB5xi", b"DV", pixel_type, start + len(body), 0, 0, 2 * (downsample > 1), len(coordinates)
        )
        for axis, first in coordinates.items():
            size = stored[axis] * downsample if axis in stored else 1
            entry += struct.pack("<4siifi", axis.encode(), first, size, 0, stored.get(axis, 1))
        data = (pixels[..., ::-1] if pixels.ndim == 3 else pixels).tobytes()
        body += _pack_czi_segment(
            b"ZISRAWSUBBLOCK", struct.pack("<iiq", 0, 0, len(data)) + entry.ljust(240, b"\0") + data
        )
        entries.append(entry)
    header = struct.pack("<ii8x32xiqqiq", 1, 0, 0, start + len(body), start, 0, 0).ljust(512, b"\0")
    directory = _pack_czi_segment(b"ZISRAWDIRECTORY", struct.pack("<i124x", len(entries)) + b"".join(entries))
    path.write_bytes(_pack_czi_segment(b"ZISRAWFILE", header) + body + directory)
    return path


def _pack_vsi_volume(*fields):
    """Return a node of a VSI's tree. Each of `fields` is its type, its tag, its index or None, and its bytes."""
    body = b""
    for number, (kind, tag, index, content) in enumerate(fields, start=1):
        payload = (b"" if index is None else struct.pack("<i", index)) + content
        next_offset = 24 + len(body) + 16 + len(payload) if number < len(fields) else 0
        body += struct.pack("<IiiI", kind | (index is not None) << 27, tag, next_offset, len(content)) + payload
    return struct.pack("<HHIqI4x", 24, 21321, 1, 24, len(fields)) + body


def _write_ets(path, rgb):
    body, index = b"", []
    for level in range(3):
        for (row, column), tile in split_tiles(downsample_image(rgb, 2**level)).items():
            data = bytes(imagecodecs.jpeg8_encode(tile, level=95))
            index.append(struct.pack("<4x4iqI4x", column, row, 0, level, 64 + 228 + len(body), len(data)))
            body += data
    header = struct.pack("<4sIIIQI4xQI20x", b"SIS", 64, 2, 4, 64, 228, 64 + 228 + len(body), len(index))
    coding = struct.pack("<4s9I68x10I2I72x", b"ETS", 0x30003, 2, 3, 4, 2, 95, 128, 128, 1, 0xFFFFFF, *[0] * 9, 0, 1)
    path.parent.mkdir(parents=True)
    path.write_bytes(header + coding + body + b"".join(index))


def write_vsi(path, stacks, positions_um=None):
    """Write the VSI `path` and its data directory.

    Each of `stacks` is its name, its type (0 a scan, 1 an overview), its pixels and its mpp. `positions_um` gives stage
    positions by the stacks' names.
    """
    node = 0x10000001
    volumes = []
    for number, (name, kind, rgb, mpp) in enumerate(stacks, start=10001):
        size = (259, 2053, None, struct.pack("<4i", 0, 0, rgb.shape[1], rgb.shape[0]))
        external = _pack_vsi_volume(size, (5, 20005, None, struct.pack("<i", 1)))
        origin = [(260, 2018, None, struct.pack("<2d", *positions_um[name]))] if positions_um else []
        properties = _pack_vsi_volume(
            *origin,
            (260, 2019, None, struct.pack("<2d", mpp, mpp)),
            (8192, 2020, None, "10^-6m^1\0".encode("utf-16-le")),
            (8192, 2030, None, f"{name}\0".encode("utf-16-le")),
            (5, 2074, None, struct.pack("<i", kind)),
        )
        frame = _pack_vsi_volume((node, 2018, None, external))
        volumes.append((node, 2001, number, _pack_vsi_volume((node, 2002, 0, frame), (node, 2005, None, properties))))
        _write_ets(path.with_name(f"_{path.stem}_") / f"stack{number}" / "frame_t.ets", rgb)
    tree = _pack_vsi_volume((node, 2000, 0, _pack_vsi_volume(*volumes)))
    tree += bytes(len(tree) % 2)
    # The tree lies between a TIFF's header and its one page, a preview of one pixel.
    tags = {256: 1, 257: 1, 258: 8, 259: 1, 262: 1, 273: 8, 277: 1, 278: 1, 279: 1}
    page = struct.pack("<H", len(tags)) + b"".join(
        struct.pack("<HHII", tag, 3, 1, value) for tag, value in tags.items()
    )
    path.write_bytes(struct.pack("<2sHI", b"II", 42, 8 + len(tree)) + tree + page + bytes(4))
    return path
