"""TensorRT-LLM behind the Runtime protocol: one runtime, and a driver for each backend."""
