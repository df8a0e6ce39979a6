"""A consumer. The modules here decide, with no I/O; `loop` runs them, and `edges` does what they ask."""
