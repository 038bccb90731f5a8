"""Ollama's models: the manifests that name them, and GGUF files as its own converter lays them out.

Such a file is shown to the rest of mag in llama.cpp's layout, so no family, drafter or adapter
knows of it. Its tensors are only renamed and viewed, and nothing is read for that.
"""
