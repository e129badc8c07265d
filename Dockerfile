# One image for every role, on vLLM's own. For NVIDIA GPUs: --build-arg VLLM_IMAGE=vllm/vllm-openai:v0.35.0
ARG VLLM_IMAGE=vllm/vllm-openai-cpu:v0.35.0

# Compose puts the user's folder in this stage's place, as does --build-context project=FOLDER.
FROM scratch AS project
COPY pyproject.toml /

# Buildah, and so Podman, refuses a COPY that matches no file. So this one also takes the project's configs,
# and the next adds a file for the COPY out of this stage.
FROM scratch AS requirements
COPY --from=project requirements*.txt *.y*ml */*.y*ml *.toml *.py *.crt /
COPY LICENSE /requirements.unused.txt

FROM ${VLLM_IMAGE}
USER root
WORKDIR /opt/rollstream
RUN command -v uv || python3 -m pip install --no-cache-dir uv

COPY pyproject.toml requirements/cuda.txt deploy/image-install.sh ./
RUN sh image-install.sh --constraints cuda.txt -r pyproject.toml \
    --extra datasets --extra images --extra s3 --extra tensorboard --extra wandb

COPY --from=requirements requirements*.txt user/
RUN if [ -f user/requirements.txt ]; then sh image-install.sh --hold -r user/requirements.txt; fi

COPY README.md LICENSE ./
COPY common common
COPY actors actors
COPY learner learner
COPY rollstream rollstream
RUN sh image-install.sh --no-deps .

WORKDIR /project
# Without this, the command would become arguments of vLLM's server.
ENTRYPOINT ["rollstream"]
CMD ["--help"]
