"""The two modules that Triton loads. Stored repositories import them by these names."""
