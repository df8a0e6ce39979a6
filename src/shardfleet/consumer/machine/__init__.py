"""A consumer's state machine. It reads no clock and does no I/O.

attempt        one shard's stay in a consumer: its phases and outcomes
blame          who is at fault for a failure, and what happens next
events         all that the machine can be told
failures       holds a failed call until there is evidence
instructions   all that the machine can ask for
lifecycle      when to load and replace the handler process
load_faults    why a handler did not load, and whether that may pass
pacing         how far to look ahead, and what counts as a straggler
presence       heartbeats, the claim on cards, and whether to take work
state          all that a consumer knows
step           a shard's way from delivery to ack; begin reading here
unconfirmed    failures that may only show a broken handler process
"""
