"""The `cpu` backend: our engine, with the model as an OpenVINO graph."""
