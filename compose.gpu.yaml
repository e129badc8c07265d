# NVIDIA GPUs. The learner takes the first LEARNER_GPUS, and each generator and teacher claims one of the rest.
# The images have names of their own, or `up` would reuse those that were built for the CPU.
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
    image: ${COMPOSE_PROJECT_NAME}-learner-gpu
    build: *image
    command: >-
      learner "${ROLLSTREAM_CONFIG:-examples/arithmetic/config.yaml}" ${ROLLSTREAM_ARGS:-}
      learner.devices=${LEARNER_GPUS:-1}
    env_file: [deploy/passed-on.gpu.env]
    environment:
      CUDA_DEVICE_ORDER: PCI_BUS_ID
      ROLLSTREAM_LOCAL_GENERATORS: ${GENERATORS:-1}  # for the memory plan
    deploy: *all-gpus

  generator: &engine
    image: ${COMPOSE_PROJECT_NAME}-generator-gpu
    build: *image
    env_file: [deploy/passed-on.gpu.env]
    environment:
      ROLLSTREAM_GPU_LOCKS: /gpu-locks
      ROLLSTREAM_LEARNER_GPUS: ${LEARNER_GPUS:-1}
    volumes:
      - gpu-locks:/gpu-locks
    deploy: *all-gpus

  teacher:
    <<: *engine
    image: ${COMPOSE_PROJECT_NAME}-teacher-gpu

  reward:
    image: ${COMPOSE_PROJECT_NAME}-reward-gpu
    build: *image  # no GPU, but no second image to download either

  dashboard:
    image: ${COMPOSE_PROJECT_NAME}-dashboard-gpu
    build: *image

volumes:
  gpu-locks:
