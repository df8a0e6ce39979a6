"""Benchmarks against real servers, beside Daft, Ray Data, Celery and Dramatiq. See `python -m benchmarks --help`."""
