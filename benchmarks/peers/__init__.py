"""Celery and Dramatiq, set up for the same work."""
