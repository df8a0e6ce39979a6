"""Finding, starting and sharing RabbitMQ and Redis.

addresses      host names and IP addresses
certificates   a private certificate authority
compose        the Docker Compose stack
config         the servers' configuration files
connections    connects to a run's servers
finder         chooses the servers for a run; begin reading here
flaws          the servers' published security flaws
local          this host's own servers
pipes          copies bytes between two connections
probes         asks a server whether it is ready
services       named servers, or else the local ones
settings       the SHARDFLEET_* variables
shared         servers that hosts find through a run's output
tls_proxy      ends TLS in front of Redis
"""
