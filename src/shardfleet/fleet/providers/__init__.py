"""The sources of machines, behind one interface.

api                calls a vendor's HTTP API, with pacing and retries
base               the Provider interface and its errors
docker             containers on a Docker engine
local              processes on this machine
registry           opens a provider by its name
runpod             pods on RunPod
runpod_endpoints   RunPod's serverless endpoints, for `fleet gc`
vast               instances on Vast.ai
"""
