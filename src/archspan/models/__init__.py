"""Hugging Face families: a config to layers with that family's tensor names. Importing this registers ours."""

from archspan.models import granite_moe, idefics3, llama, llava, mistral, mixtral, nemotron_h, qwen2, qwen3, qwen3_moe
from archspan.models.decoder import FAMILIES, Decoder

__all__ = [
    "FAMILIES",
    "Decoder",
    "granite_moe",
    "idefics3",
    "llama",
    "llava",
    "mistral",
    "mixtral",
    "nemotron_h",
    "qwen2",
    "qwen3",
    "qwen3_moe",
]
