"""One adapter per grammar engine. Each imports its library, so import it only when needed."""
