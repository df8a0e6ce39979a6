"""A standing pool: hosts that have no run file, and serve whatever is published to them.

cards          divides a machine's cards among the hosts that see them
dependencies   finds a run's requirements, and locks them
environments   builds, keeps and prunes virtual environments
guest          one ticket on one host: when to serve it, to try again, and to block it
host           the loop of `consume --pool`; begin reading here
memory         brings runs back after Redis has lost them
publishing     makes a run's snapshot and ticket
tickets        signs and checks tickets, and stores them
uv             runs uv
visit          gets a ticket's code ready, and watches its output
"""
