"""The values that a benchmark runs on: random, or from a photograph."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastheads.inputs.errors import InputError

IMAGE_SIZE = (800, 1344)
BACKBONE = "resnet18.tv_in1k"


class Features:
    description = "random normal values"

    def maps(self, batch: int, channels: int, height: int, width: int) -> Tensor:
        return torch.randn(batch, channels, height, width)

    def rows(self, count: int, width: int) -> Tensor:
        side = int(count**0.5) + 1
        return self.maps(1, width, side, side)[0].flatten(1).T[:count].contiguous()


class PhotographFeatures(Features):
    """A pretrained ResNet's stages, brought to any channel count as an untrained FPN would."""

    def __init__(self, path: Path, pixels: Tensor, backbone: Any) -> None:
        self.description = f"{path.name} through {BACKBONE}"
        image = F.interpolate(pixels[None] / 255, IMAGE_SIZE, mode="bilinear", antialias=True)
        mean, std = (
            torch.tensor(backbone.pretrained_cfg[key])[:, None, None] for key in ("mean", "std")
        )
        with torch.no_grad():
            self.stages: list[Tensor] = backbone.eval()((image - mean) / std)

    def maps(self, batch: int, channels: int, height: int, width: int) -> Tensor:
        stage = min(self.stages, key=lambda stage: abs(stage.shape[2] - height))
        lateral = F.conv2d(stage, torch.randn(channels, stage.shape[1], 1, 1))
        resized = F.interpolate(lateral / lateral.std(), (height, width), mode="bilinear")
        return resized.expand(batch, -1, -1, -1).contiguous()


def choose(image: Path | None, sample: bool, progress: Callable[[str], None]) -> Features:
    """Only the sample photograph gives way to random values when the weights cannot be had."""
    if sample:
        import matplotlib

        image = Path(matplotlib.get_data_path()) / "sample_data" / "grace_hopper.jpg"
    if image is None:
        return Features()
    import timm

    from fastheads.data.images import read_image

    pixels = read_image(image)
    progress(f"running {image.name} through {BACKBONE}")
    try:
        backbone = timm.create_model(BACKBONE, pretrained=True, features_only=True)
    except Exception as error:  # the hub's client raises many kinds
        reason = f"cannot download the weights of {BACKBONE} ({type(error).__name__})"
        if not sample:
            raise InputError(f"{reason}: {error}") from error
        progress(f"{reason}; using random features instead")
        return Features()
    return PhotographFeatures(image, pixels, backbone)
