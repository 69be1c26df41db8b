"""The public attention functions, which check their arguments and call the engine."""
