"""The vision encoder of `fairgrid train --new-model`, registered with the Auto classes of `transformers`."""

from typing import Any

import torch
import transformers
from torch import nn
from transformers import initialization
from transformers.modeling_outputs import BaseModelOutputWithPooling


class TileEncoderConfig(transformers.PreTrainedConfig):
    """The sizes of a `TileEncoder`. `patch_size` is the side of one grid cell, in pixels."""

    model_type = "fairgrid_tile_encoder"
    patch_size: int = 4
    hidden_size: int = 32
    num_hidden_layers: int = 6


class TileEncoder(transformers.PreTrainedModel):
    """Embeds each cell, applies pre-activation residual 3x3 convolutions, and max-pools into one token.

    It is invariant to translation, so it generalises to unseen layouts. No encoder of `transformers` ends
    with a global max pool, and those that pool by attention needed many times more samples.

    The first convolution has no padding, so the others skip the border: 28 of the 64 cells of an 8x8 board.
    """

    config_class = TileEncoderConfig
    main_input_name = "pixel_values"
    _supports_sdpa = True  # it has no attention, but a parent model requires this of its parts

    def __init__(self, config: TileEncoderConfig) -> None:
        super().__init__(config)
        width = config.hidden_size
        self.embedding = nn.Conv2d(3, width, config.patch_size, stride=config.patch_size)
        self.layers = nn.ModuleList(
            nn.Conv2d(width, width, 3, padding=min(index, 1)) for index in range(config.num_hidden_layers)
        )
        self.post_init()

    def _init_weights(self, module: nn.Module) -> None:
        if isinstance(module, nn.Conv2d) and module.bias is not None:
            bound = module.weight[0].numel() ** -0.5
            initialization.uniform_(module.weight, -bound, bound)
            initialization.uniform_(module.bias, -bound, bound)

    def forward(self, pixel_values: torch.Tensor, **_: Any) -> BaseModelOutputWithPooling:
        features = self.embedding(pixel_values.contiguous(memory_format=torch.channels_last))
        first_layer, *other_layers = self.layers
        features = features[..., 1:-1, 1:-1] + first_layer(features.relu())
        for layer in other_layers:
            features = features + layer(features.relu())
        return BaseModelOutputWithPooling(last_hidden_state=features.amax((2, 3), keepdim=True))


transformers.AutoConfig.register(TileEncoderConfig.model_type, TileEncoderConfig)
transformers.AutoModel.register(TileEncoderConfig, TileEncoder)
