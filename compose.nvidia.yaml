# Needs the NVIDIA Container Toolkit. Every replica sees every card, and they divide them through the ledger.
services:
  consumer:
    build:
      args:
        EXTRAS: ${SHARDFLEET_EXTRAS:-s3,docker,pool,embed-gpu}
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu, compute, utility]}
