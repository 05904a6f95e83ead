"""Carries embeddings and KV pages between the nodes of a disaggregated LLM server."""

from ._core import __version__

__all__ = ["__version__"]
