"""The process that owns a server's public ports, and checks each caller before Triton hears it."""
