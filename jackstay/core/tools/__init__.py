"""Tool calls whose arguments fit their schema, on any model and any backend."""
