"""Networks, losses and methods. Importing this package registers them all."""

from i2i_zoo.models.backbone import FrozenBackbone
from i2i_zoo.models.blocks.adain import AdaIN
from i2i_zoo.models.blocks.adalin import AdaLIN, LayerInstanceNorm, clamp_rho
from i2i_zoo.models.blocks.affine_norm import AffineInstanceNorm
from i2i_zoo.models.blocks.attention import Attention, FullAttention, SAGANAttention, SpatialReductionAttention
from i2i_zoo.models.blocks.cam import CAMAttention
from i2i_zoo.models.blocks.conv import DepthwiseConv
from i2i_zoo.models.blocks.dpsa import DPSA, TokenSparseAttention
from i2i_zoo.models.blocks.gelu import GELU
from i2i_zoo.models.blocks.hybrid_perception import HybridPerceptionBlock
from i2i_zoo.models.blocks.norm import InstanceNorm, SpatialLayerNorm
from i2i_zoo.models.blocks.residual import ResidualBlock
from i2i_zoo.models.discriminators.augmented import AugmentedDiscriminator
from i2i_zoo.models.discriminators.base import Discriminator, DiscriminatorOutput
from i2i_zoo.models.discriminators.combined import CombinedDiscriminator
from i2i_zoo.models.discriminators.content import ContentDiscriminator
from i2i_zoo.models.discriminators.multi_scale import CouncilDiscriminator, MultiScaleDiscriminator
from i2i_zoo.models.discriminators.patchgan import CycleGANDiscriminator, PatchGANDiscriminator
from i2i_zoo.models.discriminators.pretrained import BackboneDiscriminator
from i2i_zoo.models.discriminators.spectral_norm import apply_spectral_norm
from i2i_zoo.models.discriminators.stargan import StarGANDiscriminator
from i2i_zoo.models.discriminators.ugatit import UGATITDiscriminator
from i2i_zoo.models.encoders.style import ConvStyleEncoder, StyleEncoder, VariationalStyleEncoder
from i2i_zoo.models.generators.base import Generator, Translation
from i2i_zoo.models.generators.council import CouncilGenerator
from i2i_zoo.models.generators.drit import DRITGenerator
from i2i_zoo.models.generators.drn import DRNSegmenter
from i2i_zoo.models.generators.guide import BackboneGuide
from i2i_zoo.models.generators.ittr import ITTRGenerator
from i2i_zoo.models.generators.munit import MUNITGenerator
from i2i_zoo.models.generators.resnet import CycleGANGenerator, ResNetGenerator
from i2i_zoo.models.generators.stargan import StarGANGenerator
from i2i_zoo.models.generators.timm_block import TimmBlock
from i2i_zoo.models.generators.ugatit import UGATITGenerator
from i2i_zoo.models.generators.unet import UNetGenerator
from i2i_zoo.models.heads.focus import FocusHead
from i2i_zoo.models.heads.patch_projection import PatchProjectionHead
from i2i_zoo.models.heads.query_attention import QueryAttentionHead
from i2i_zoo.models.heads.spatial_correlation import SpatialCorrelationHead
from i2i_zoo.models.losses.classification import ClassificationLoss
from i2i_zoo.models.losses.council import CouncilLoss
from i2i_zoo.models.losses.distance import DistanceLoss
from i2i_zoo.models.losses.focus import FocusLoss
from i2i_zoo.models.losses.gan import GANLoss, HingeGANLoss, LeastSquaresGANLoss, LogGANLoss, WassersteinGANLoss
from i2i_zoo.models.losses.geometry import GeometryConsistencyLoss
from i2i_zoo.models.losses.masks import MaskConsistencyLoss, RegionPreservationLoss
from i2i_zoo.models.losses.mode_seeking import ModeSeekingLoss
from i2i_zoo.models.losses.monce import MoNCELoss
from i2i_zoo.models.losses.patch_nce import PatchNCELoss
from i2i_zoo.models.losses.penalties import GradientPenalty, R1Penalty
from i2i_zoo.models.losses.perceptual import PerceptualLoss
from i2i_zoo.models.losses.pixel import EdgeLoss, L1Loss, L2Loss, ReconstructionLoss, SSIMLoss, TotalVariationLoss
from i2i_zoo.models.losses.saturating_hinge import SaturatingHingeGANLoss
from i2i_zoo.models.losses.spatial_correlation import SpatialContrastLoss, SpatialCorrelationLoss
from i2i_zoo.models.losses.structure import StructureLoss
from i2i_zoo.models.methods.base import Method
from i2i_zoo.models.methods.council_gan import CouncilGAN
from i2i_zoo.models.methods.cut import CUT
from i2i_zoo.models.methods.cyclegan import CycleGAN
from i2i_zoo.models.methods.dclgan import DCLGAN
from i2i_zoo.models.methods.distancegan import DistanceGAN
from i2i_zoo.models.methods.drit import DRIT
from i2i_zoo.models.methods.fixed_point_gan import FixedPointGAN
from i2i_zoo.models.methods.gcgan import GcGAN
from i2i_zoo.models.methods.lsesim import LSeSim
from i2i_zoo.models.methods.munit import MUNIT
from i2i_zoo.models.methods.pix2pix import Pix2Pix
from i2i_zoo.models.methods.segmentation import Segmentation
from i2i_zoo.models.methods.stargan import StarGAN
from i2i_zoo.models.methods.ugatit import UGATIT
from i2i_zoo.models.methods.unit import UNIT
from i2i_zoo.models.methods.updates import descend, frozen, settle
from i2i_zoo.models.training_buffers import ImagePool, Memory
from i2i_zoo.structures.condition import Condition

__all__ = [
    "CUT",
    "DCLGAN",
    "DPSA",
    "DRIT",
    "GELU",
    "MUNIT",
    "UGATIT",
    "UNIT",
    "AdaIN",
    "AdaLIN",
    "AffineInstanceNorm",
    "Attention",
    "AugmentedDiscriminator",
    "BackboneDiscriminator",
    "BackboneGuide",
    "CAMAttention",
    "ClassificationLoss",
    "CombinedDiscriminator",
    "Condition",
    "ContentDiscriminator",
    "ConvStyleEncoder",
    "CouncilDiscriminator",
    "CouncilGAN",
    "CouncilGenerator",
    "CouncilLoss",
    "CycleGAN",
    "CycleGANDiscriminator",
    "CycleGANGenerator",
    "DRITGenerator",
    "DRNSegmenter",
    "DepthwiseConv",
    "Discriminator",
    "DiscriminatorOutput",
    "DistanceGAN",
    "DistanceLoss",
    "EdgeLoss",
    "FixedPointGAN",
    "FocusHead",
    "FocusLoss",
    "FrozenBackbone",
    "FullAttention",
    "GANLoss",
    "GcGAN",
    "Generator",
    "GeometryConsistencyLoss",
    "GradientPenalty",
    "HingeGANLoss",
    "HybridPerceptionBlock",
    "ITTRGenerator",
    "ImagePool",
    "InstanceNorm",
    "L1Loss",
    "L2Loss",
    "LSeSim",
    "LayerInstanceNorm",
    "LeastSquaresGANLoss",
    "LogGANLoss",
    "MUNITGenerator",
    "MaskConsistencyLoss",
    "Memory",
    "Method",
    "MoNCELoss",
    "ModeSeekingLoss",
    "MultiScaleDiscriminator",
    "PatchGANDiscriminator",
    "PatchNCELoss",
    "PatchProjectionHead",
    "PerceptualLoss",
    "Pix2Pix",
    "QueryAttentionHead",
    "R1Penalty",
    "ReconstructionLoss",
    "RegionPreservationLoss",
    "ResNetGenerator",
    "ResidualBlock",
    "SAGANAttention",
    "SSIMLoss",
    "SaturatingHingeGANLoss",
    "Segmentation",
    "SpatialContrastLoss",
    "SpatialCorrelationHead",
    "SpatialCorrelationLoss",
    "SpatialLayerNorm",
    "SpatialReductionAttention",
    "StarGAN",
    "StarGANDiscriminator",
    "StarGANGenerator",
    "StructureLoss",
    "StyleEncoder",
    "TimmBlock",
    "TokenSparseAttention",
    "TotalVariationLoss",
    "Translation",
    "UGATITDiscriminator",
    "UGATITGenerator",
    "UNetGenerator",
    "VariationalStyleEncoder",
    "WassersteinGANLoss",
    "apply_spectral_norm",
    "clamp_rho",
    "descend",
    "frozen",
    "settle",
]
