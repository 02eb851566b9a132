from torch import Tensor, nn


def reset_like_conv(fan_in: int, *parameters: Tensor | None) -> None:
    """torch's default for the weight and bias of a convolution."""
    bound = fan_in**-0.5
    for parameter in parameters:
        if parameter is not None:
            nn.init.uniform_(parameter, -bound, bound)
