"""What each command does to a run, with no parsing and no printing.

checked_plans     makes a command's plans, and refuses what can be refused
consume           `consume`: waits for a run, and supervises consumers
control           `pause`, `resume` and `cancel`
doctor            `doctor`: checks each thing that a run depends on
fleet_cleanup     `fleet down` and `fleet gc`
fleet_up          `fleet plan` and `fleet up`
local_consumers   the consumers that `run` starts
monitor           `monitor`: the passes over every run, with metrics
publish           `publish`, and the commands that queue shards again
python            `execute`, `publish` and `status` for scripts and notebooks
question          asks before finished work is replaced
redo              `redo`: chooses outputs to make again
result            what those three functions return
run               `run` from start to end; begin reading here
step_work         works on a pipeline's steps, for `run` and `consume`
trial             `try`: one shard in the foreground
wait              `publish --wait`
"""
