"""The decoder, from the encoder's maps to one feature vector per block."""

from torch import Tensor, nn
from torch.nn.functional import interpolate


def make_convolution_block(in_channels: int, out_channels: int, kernel_size: int) -> nn.Sequential:
    """Return a size-preserving `kernel_size` convolution from `in_channels` to `out_channels`, with batch norm."""
    layer = nn.Conv2d(in_channels, out_channels, kernel_size, padding=kernel_size // 2, bias=False)
    return nn.Sequential(layer, nn.BatchNorm2d(out_channels))


class Decoder(nn.Module):
    """A residual block on the coarsest map, then a top-down path that narrows to `width`."""

    def __init__(self, encoder_widths: list[int], width: int) -> None:
        super().__init__()
        widths = [width * (level + 1) for level in range(len(encoder_widths))]
        top_width = widths[-1]
        self.lateral = nn.ModuleList(
            make_convolution_block(in_channels, out_channels, 1)
            for in_channels, out_channels in zip(encoder_widths, widths, strict=True)
        )
        self.residual = nn.Sequential(
            make_convolution_block(top_width, top_width, 3), nn.ReLU(), make_convolution_block(top_width, top_width, 3)
        )
        self.narrow = nn.ModuleList(
            make_convolution_block(in_channels, out_channels, 1)
            for in_channels, out_channels in zip(widths[1:], widths, strict=False)
        )
        self.smooth = nn.ModuleList(make_convolution_block(channels, channels, 3) for channels in widths[:-1])

    def forward(self, encoder_maps: list[Tensor], grid_shape: tuple[int, int]) -> tuple[Tensor, list[Tensor]]:
        """Return the features (batch, width, *`grid_shape`), and `encoder_maps` projected to the decoder's widths."""
        projected_maps = [lateral(feature_map) for lateral, feature_map in zip(self.lateral, encoder_maps, strict=True)]
        features = projected_maps[-1].relu()
        if len(encoder_maps) == 1:
            features = interpolate(features, size=grid_shape, mode="bilinear")
        features = (features + self.residual(features)).relu()
        for level in reversed(range(len(encoder_maps) - 1)):
            features = interpolate(self.narrow[level](features), scale_factor=2.0) + projected_maps[level]
            features = self.smooth[level](features.relu()).relu()
        return features, projected_maps
