"""The conformance suite: what any jackstay server must do, whatever its backend and model."""
