"""/v1/responses, without state."""
