# Gives training a GPU. The host needs NVIDIA's driver and container toolkit.
services:
  prepare:
    build:
      args: {EXTRA_PACKAGES: "tensorflow[and-cuda]"}
  scheduler:
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: 1, capabilities: [gpu]}
