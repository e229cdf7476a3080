"""Checks before a launch, and the processes of a running server."""
