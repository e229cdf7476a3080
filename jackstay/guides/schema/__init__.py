"""JSON Schema: its translation to a grammar, and its final check."""
