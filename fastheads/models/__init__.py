"""The detectors of the CODH and FFAD papers, and their baselines."""

from fastheads.models.checkpoint import load, save
from fastheads.models.mmdet_weights import load_mmdet
from fastheads.models.zoo import create_model, list_models

__all__ = ["create_model", "list_models", "load", "load_mmdet", "save"]
