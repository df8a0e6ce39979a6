"""The files that `init` writes. Each module gives them as bytes by name, and writes nothing itself."""
