"""Triton model repositories: ours, rendered from a `Deployment`, and users' own templates."""
