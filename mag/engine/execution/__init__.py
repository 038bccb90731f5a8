"""Runs a loaded model's steps: continuous batching, chunked prefill and sampling."""
