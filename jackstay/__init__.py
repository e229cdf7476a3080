"""From a Hugging Face model to guided answers from a Triton server."""
