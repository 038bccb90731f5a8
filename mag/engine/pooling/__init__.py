"""Embedding and reranking: inputs of many requests are packed into steps that keep no KV."""
