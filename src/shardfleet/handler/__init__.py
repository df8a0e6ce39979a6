"""The side on which users' code runs. It imports little, so that it starts fast and clashes with nothing."""
