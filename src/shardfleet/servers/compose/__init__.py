"""Configuring the Docker Compose stack.

config_files   writes the configuration that the servers' containers mount
env_file       reads and updates .env
setup          chooses passwords, ports, folders and overrides
stack          a configured stack, and its URLs
"""
