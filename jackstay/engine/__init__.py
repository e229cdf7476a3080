"""Continuous batching, a prefix cache and speculative decoding around any `Runner`."""
