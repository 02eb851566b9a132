from typing import Any

from torch import Tensor, nn


def reset_like_conv(fan_in: int, *parameters: Tensor | None) -> None:
    """torch's default for the weight and bias of a convolution."""
    bound = fan_in**-0.5
    for parameter in parameters:
        if parameter is not None:
            nn.init.uniform_(parameter, -bound, bound)


def reset_xavier(*layers: Any) -> None:
    for layer in layers:
        nn.init.xavier_uniform_(layer.weight)
        if layer.bias is not None:
            nn.init.zeros_(layer.bias)


def reset_normal(std: float, *layers: Any) -> None:
    for layer in layers:
        nn.init.normal_(layer.weight, std=std)
        if layer.bias is not None:
            nn.init.zeros_(layer.bias)
