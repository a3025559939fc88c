"""A discriminator on frozen features, after Projected GAN (Sauer et al., 2021) and Kumari et al. (2022)."""

import torch
from einops import rearrange
from torch import Tensor, nn

from i2i_zoo.errors import check_count
from i2i_zoo.models.backbone import normalize_channels
from i2i_zoo.models.blocks.conv import LEAKY_RELU, ConvNormAct, PointwiseConv, build_same_conv
from i2i_zoo.models.discriminators.base import (
    Discriminator,
    DiscriminatorOutput,
    PhaseScores,
    get_image_channels,
    split_batches,
)
from i2i_zoo.models.discriminators.batch_head import BatchHead
from i2i_zoo.models.discriminators.classification import ClassificationHeads
from i2i_zoo.models.discriminators.spectral_norm import apply_spectral_norm
from i2i_zoo.models.init import initialize_weights
from i2i_zoo.registry import MODELS, Cfg

RESNET18: Cfg = dict(type="FrozenBackbone", name="resnet18.a1_in1k", layers=[1, 2, 3])


@MODELS.register_module()
class BackboneDiscriminator(Discriminator):
    """Scores each feature map of a frozen timm network with a small head. Only the heads train.

    It returns one logit map for each of those feature maps, which after a layer norm are also its features.

    Args:
        in_channels: The number of input channels. The backbone sees them in groups of three if that divides them, and
            otherwise each as a gray image.
        backbone: The config of a FrozenBackbone.
        width: The hidden channels of each head.
        act_cfg: The activation in the heads.
        init: The heads' weight initialization: "xavier", "normal", "kaiming", or None for PyTorch's default.
        init_gain: The gain of "xavier", or the standard deviation of "normal".
        spectral_norm: Apply spectral normalization to the heads. The backbone is never normalized.
        num_classes: If above 0, also compute that many class logits from each feature map.
        batch_heads: Also score how much the images of a batch differ in each feature map, which opposes mode collapse.
            These logits, each (B, 1, 1, 1), follow the others. They require batches of at least two images.
    """

    def __init__(
        self,
        in_channels: int = 3,
        backbone: Cfg = RESNET18,
        width: int = 64,
        act_cfg: Cfg = LEAKY_RELU,
        init: str | None = None,
        init_gain: float = 0.02,
        spectral_norm: bool = False,
        num_classes: int = 0,
        batch_heads: bool = False,
    ) -> None:
        super().__init__()
        check_count("The discriminator's width", width)
        self.in_channels = in_channels
        self.backbone = MODELS.build(backbone)
        self.min_size = self.backbone.min_size
        group_count = in_channels // get_image_channels(in_channels)
        feature_channels = [group_count * channels for channels in self.backbone.channels]
        self.heads = nn.ModuleList(
            nn.Sequential(
                ConvNormAct(PointwiseConv(channels, width), width, None, act_cfg),
                ConvNormAct(build_same_conv(width, width, 3), width, None, act_cfg),
                PointwiseConv(width, 1),
            )
            for channels in feature_channels
        )
        self.class_heads = ClassificationHeads(feature_channels, num_classes)
        self.batch_heads = nn.ModuleList(BatchHead(dim, width, act_cfg) for dim in feature_channels if batch_heads)
        initialize_weights(self, init, init_gain)
        if spectral_norm:
            apply_spectral_norm(self)

    def forward_outputs(self, image: Tensor) -> DiscriminatorOutput:
        features = self._extract_features(image)
        logits = self._score_features(features) + self._score_diversity(features)
        return DiscriminatorOutput(logits, self.class_heads(features), features=features)

    @property
    def mixes_images(self) -> bool:
        return bool(self.batch_heads) or super().mixes_images

    @property
    def reuses_features(self) -> bool:
        is_frozen = not any(parameter.requires_grad for parameter in self.backbone.parameters())
        return self._inherits_forward(BackboneDiscriminator) and is_frozen

    def score_phases(self, fake: Tensor, real: Tensor) -> PhaseScores:
        if not self.reuses_features:
            return super().score_phases(fake, real)
        fake_features, real_features = self._extract_features(fake), self._extract_features(real)
        features = [torch.cat([x.detach(), y]) for x, y in zip(fake_features, real_features, strict=True)]
        fake_logits, real_logits = split_batches(self._score_features(features), len(fake))
        return PhaseScores(
            fake_logits + self._score_diversity([x.detach() for x in fake_features]),
            real_logits + self._score_diversity(real_features),
            lambda: self._score_features(fake_features) + self._score_diversity(fake_features),
        )

    def _extract_features(self, image: Tensor) -> list[Tensor]:
        groups = image.reshape(-1, get_image_channels(self.in_channels), *image.shape[2:])
        features = [normalize_channels(x).permute(0, 2, 3, 1) for x in self.backbone(groups)]
        return [rearrange(x, "(b groups) h w c -> b (groups c) h w", b=len(image)) for x in features]

    def _score_features(self, features: list[Tensor]) -> list[Tensor]:
        return [head(x) for x, head in zip(features, self.heads, strict=True)]

    def _score_diversity(self, features: list[Tensor]) -> list[Tensor]:
        return [head(x) for x, head in zip(features, self.batch_heads, strict=False)]
