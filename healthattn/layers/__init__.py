"""Building blocks, one mechanism to a file. They need torch and nothing else."""

from healthattn.layers.arelu import AReLU
from healthattn.layers.argru import ARGRU
from healthattn.layers.cbam import CBAM
from healthattn.layers.criss_cross import CrissCrossAttention
from healthattn.layers.deformable import DeformableAttention
from healthattn.layers.dual_attention import DualAttention, ShapeGate
from healthattn.layers.local import LocalSelfAttention
from healthattn.layers.multi_time import MultiTimeAttention
from healthattn.layers.noise import FeatureNoise
from healthattn.layers.pooling import AttentionPooling
from healthattn.layers.recurrent_head import RecurrentHead

__all__ = [
    "ARGRU",
    "CBAM",
    "AReLU",
    "AttentionPooling",
    "CrissCrossAttention",
    "DeformableAttention",
    "DualAttention",
    "FeatureNoise",
    "LocalSelfAttention",
    "MultiTimeAttention",
    "RecurrentHead",
    "ShapeGate",
]
