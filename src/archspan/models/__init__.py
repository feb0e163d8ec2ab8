"""Hugging Face families: a config to layers with that family's tensor names. Importing this registers ours."""

from archspan.models import llama, mistral, qwen2, qwen3
from archspan.models.decoder import FAMILIES, Decoder

__all__ = ["FAMILIES", "Decoder", "llama", "mistral", "qwen2", "qwen3"]
