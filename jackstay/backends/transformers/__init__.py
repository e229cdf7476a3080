"""The `transformers` backend: our engine around transformers' own model code, on any device."""
