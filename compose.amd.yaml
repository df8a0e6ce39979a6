# Needs a ROCm BASE_IMAGE. Every replica sees every card, and they divide them through the ledger.
services:
  consumer:
    devices: [/dev/kfd, /dev/dri]
    group_add: ["${AMD_GPU_GROUP:?run `make up` with --gpus amd}"]
