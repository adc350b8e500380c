"""Loading a trained network from its weights file."""

from pathlib import Path

import torch

from countihc.config.training import Student
from countihc.models.network.counting_network import CountingNetwork
from countihc.models.network.weights import load_tensors


def load_network(student: Student, weights_path: Path) -> CountingNetwork:
    """Return the network with the architecture `student` and the weights in `weights_path`, in evaluation mode."""
    weights = load_tensors(weights_path)
    if student.head == "regression":  # This head stores no anchors, and takes only the class count from them.
        anchors = torch.empty(len(weights["head.linear.bias"]), 0, 0)
    else:
        anchors = weights["head.anchors"]
    network = CountingNetwork(student, anchors)
    network.load_state_dict(weights)
    return network.eval()
