"""Rule `count`: count every crop with a fine-tuned teacher's counting head."""

from pathlib import Path

import numpy as np
import torch

from countihc.config.training import Sampling, Student
from countihc.io.files import write_parquet
from countihc.models.network.encoder import normalise_pixels
from countihc.models.network.loading import load_network
from countihc.training.distil.cache import open_array
from countihc.training.distil.sample import extract_nested_crops
from countihc.training.loop import get_device, make_autocast


def count_crop_groups(
    *, network: Student, input_px: int, sampling: Sampling, weights_path: Path, crops_directory: Path, output_path: Path
) -> None:
    """Write the tumour cell counts by group, crop and class to `output_path`, in the format of rule `probe`.

    The teacher has the architecture `network` and the weights in `weights_path`. The groups in `crops_directory` are
    cropped as `sampling` configures, and resized to `input_px`.
    """
    model = load_network(network, weights_path).to(get_device())
    groups = open_array(crops_directory / "crops.zarr")
    counts = []
    with torch.no_grad(), make_autocast():
        for group_index in range(groups.shape[0]):
            group = np.asarray(groups[group_index])
            pixels = extract_nested_crops(group, sampling.crops, input_px)
            prediction = model(normalise_pixels(torch.from_numpy(pixels).to(get_device())))
            counts.append((prediction.density * prediction.tumour_log_odds.sigmoid()).sum(dim=(2, 3)).tolist())
    write_parquet(output_path, {"group": np.arange(len(counts)), "counts": counts})
