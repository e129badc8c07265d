# Generators alone, on another host with NVIDIA GPUs. Use this file in place of the others.
name: rollstream-generators

services:
  generator:
    extends: {file: compose.yaml, service: generator}
    depends_on: !reset {}
    build:
      args:
        VLLM_IMAGE: vllm/vllm-openai:v0.35.0
    env_file: [deploy/passed-on.gpu.env]
    environment:
      REDIS_URL: ${REDIS_URL:?set it in .env to the Redis on the learner's host}
      ROLLSTREAM_GPU_LOCKS: /gpu-locks
    volumes:
      - gpu-locks:/gpu-locks
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu]}

volumes:
  cache:
  gpu-locks:
