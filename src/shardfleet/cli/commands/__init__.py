"""The commands. Each imports what it needs only when it runs, so that `--help` is quick.

control      retry, redo, pause, resume, cancel
fleet        fleet plan, up, down, gc
init         init
inspection   status, failures, logs, verify, doctor
monitor      monitor
page         ui, report
services     services install, up, down, env, configure
trial        try
work         run, plan, publish, consume
"""
