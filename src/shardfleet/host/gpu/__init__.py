"""Finding GPUs, reading them, and choosing which to use.

amd           runs AMD's tools
amd_reports   parses what AMD's tools print
fallback      notices a handler that runs on the CPU despite its card
faults        classifies the errors of GPU frameworks
identity      names a card that has no UUID
nvidia        reads NVIDIA cards through NVML
probe         reads every card once
selection     works out which cards are visible, and pins a process to its own
tenancy       reserves cards against other runs on this host
watch         keeps readings fresh on a thread
"""
