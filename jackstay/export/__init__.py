"""Container and Kubernetes files that run `jackstay serve` with the same settings."""
