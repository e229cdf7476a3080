"""What runs inside Triton's Python backend: the request's path, the same for every runtime."""
