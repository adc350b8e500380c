"""From density maps to cells, scores and agreement."""
