# NVIDIA GPUs. The learner takes the first LEARNER_GPUS, and each generator claims its own from the rest.
x-image: &image
  args:
    VLLM_IMAGE: vllm/vllm-openai:v0.35.0

x-all-gpus: &all-gpus
  resources:
    reservations:
      devices:
        - {driver: nvidia, count: all, capabilities: [gpu]}

services:
  learner:
    build: *image
    command: >-
      learner "${ROLLSTREAM_CONFIG:-examples/arithmetic/config.yaml}" ${ROLLSTREAM_ARGS:-}
      learner.devices=${LEARNER_GPUS:-1}
    environment:
      CUDA_DEVICE_ORDER: PCI_BUS_ID
      CUDA_VISIBLE_DEVICES:
      ROLLSTREAM_GPU_SHARE:
      ROLLSTREAM_LOCAL_GENERATORS: ${GENERATORS:-1}  # for the memory plan
    deploy: *all-gpus

  generator:
    build: *image
    environment:
      CUDA_VISIBLE_DEVICES:
      ROLLSTREAM_GPU_LOCKS: /gpu-locks
      ROLLSTREAM_GPU_SHARE:
      ROLLSTREAM_LEARNER_GPUS: ${LEARNER_GPUS:-1}
    volumes:
      - gpu-locks:/gpu-locks
    deploy: *all-gpus

  reward:
    build: *image  # no GPU, but no second image to download either

  dashboard:
    build: *image

volumes:
  gpu-locks:
