"""The user's code. It is copied into a project, as job.py and wording.py, and edited there."""
