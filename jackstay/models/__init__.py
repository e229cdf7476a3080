"""Models on disk: sources, checkpoints, tokenizers and the build cache."""
