"""Benchmarks against real servers, beside Celery and Dramatiq. See `python -m benchmarks --help`."""
