"""The OpenAI API: a process of its own that turns each request into requests to Triton."""
