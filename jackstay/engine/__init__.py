"""Continuous batching on OpenVINO's paged attention, for machines without a GPU."""
