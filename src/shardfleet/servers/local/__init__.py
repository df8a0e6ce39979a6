"""A private RabbitMQ and Redis that shardfleet installs and runs on this host.

commands      each server's command line and configuration files
folder        the files and locks that commands and the keeper share
installer     installs the servers from conda-forge
keeper        the detached process that owns the servers
process       starts and stops one server process
servers       how a command joins, waits for and leaves the servers
state         the ports and passwords that are kept between commands
supervision   restarts a server that has died
"""
