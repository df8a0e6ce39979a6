"""What each command does to a run, with no parsing and no printing.

checked_plans     makes a command's plans, and refuses what can be refused
consume           `consume`: waits for a run, and supervises consumers
control           `pause`, `resume` and `cancel`
doctor            `doctor`: checks each thing that a run depends on
fleet_cleanup     `fleet down` and `fleet gc`
fleet_up          `fleet plan` and `fleet up`
frame_kinds       takes each kind of frame to Arrow, and joins results to it
frames            `apply`: a handler over a frame
head_start        starts consumers before the plan is made
local_consumers   the consumers that `run` starts
monitor           `monitor`: the passes over every run, with metrics
output_table      a run's output as a pyarrow dataset
publish           `publish`, and the commands that queue shards again
python            `execute`, `publish` and `status` for scripts and notebooks
question          asks before finished work is replaced
redo              `redo`: chooses outputs to make again
result            what those three functions return
run               `run` from start to end; begin reading here
run_options       what `run` adds to a run's own keys
step_work         works on a pipeline's steps, for `run` and `consume`
trial             `try`: one shard in the foreground
wait              `publish --wait`
"""
