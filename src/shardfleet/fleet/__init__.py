"""Renting machines for a run, and destroying them once they are of no more use.

addresses     tells whether a URL points at this machine
agent         the program that each machine runs
controller    the loop that keeps the fleet at the size that is wanted
labels        machine labels, and the variables that a machine is given
live_run      connects the controller to the real ledger and store
machines      lists, creates and destroys one fleet's machines
notes         funding and exit reports, exchanged through the store
observation   updates the state from listings and the run's status
orphan        decides when a machine destroys itself
preflight     checks a run before anything is rented
providers     where machines come from
ramp          decides how many machines to have
renter        adds machines within the budget
repairs       decides which machines to restart or give up
report        describes the fleet for `status` and the metrics
spend         works out cost and speed
state         what the controller remembers
state_file    keeps the state in the store, for one controller at a time
view          what the controller knows about the run
"""
