"""Starts an engine for each teacher, on the model's own files."""

import asyncio
import contextlib
import os
from collections.abc import Iterator, Mapping
from pathlib import Path

import structlog
from huggingface_hub import snapshot_download

from actors.weights.scratch import model_folder
from common.config.generator import GeneratorConfig
from common.config.model import ModelConfig
from common.config.teacher import Teacher
from common.errors import InputError, first_line
from common.gpus import SHARE
from common.messages import Settings
from common.teaching import vocabulary_fault

from . import start_engine
from .gpu_claim import claim_gpus, memory_share
from .interface import Engine, EngineStart

log = structlog.get_logger()

_FILES = ("*.json", "*.py", "*.txt", "*.model", "*.tiktoken", "model*.safetensors")
_VLLM = {
    "enforce_eager": True,  # CUDA graphs speed up only the decoding, and a teacher does none
    "max_num_batched_tokens": 1024,  # each token of a batch has logits
}


async def open_teachers(
    settings: Settings, teachers: Mapping[str, Teacher], stack: contextlib.AsyncExitStack
) -> dict[str, Engine]:
    """The engines by the teachers' ids. The stack closes them."""
    await asyncio.to_thread(claim_gpus, settings.config.teacher_settings.width, settings.gpu_split)
    engines = {}
    with _sharing_the_gpu(len(teachers)):
        for key, teacher in teachers.items():
            model = teacher.model.model_copy(update={"revision": settings.teacher_revisions.get(key)})
            start = await asyncio.to_thread(_prepare, settings, model)
            try:
                engines[key] = await start_engine(start)
            except InputError as error:  # The engines name the generator's settings.
                raise InputError(str(error).replace("generator.", "teacher.")) from None
            stack.push_async_callback(engines[key].close)
            log.info("teacher loaded", model=model.name)
    return engines


@contextlib.contextmanager
def _sharing_the_gpu(engines: int) -> Iterator[None]:
    given = os.environ.get(SHARE, "")
    os.environ[SHARE] = str(memory_share() / engines)
    try:
        yield
    finally:
        os.environ[SHARE] = given


def _prepare(settings: Settings, model: ModelConfig) -> EngineStart:
    """The run's settings as an engine reads them, with the teacher in the student's place."""
    from transformers import AutoConfig, AutoTokenizer

    config, own = settings.config, settings.config.teacher_settings
    try:
        folder = _folder(model)
        limit = getattr(
            AutoConfig.from_pretrained(folder, **model.code_options).get_text_config(),
            "max_position_embeddings",
            None,
        )
        vocabulary = AutoTokenizer.from_pretrained(folder, **model.code_options).get_vocab()
    except (OSError, ValueError) as error:
        raise InputError(f"teacher.name: cannot load '{model.name}' here: {first_line(error)}") from None
    # The learner has checked its own copy, and this host's may be another.
    with model_folder(settings.files) as files:
        student = AutoTokenizer.from_pretrained(files, **config.model.code_options)
    if fault := vocabulary_fault(student.get_vocab(), vocabulary):
        raise InputError(f"The teacher '{model.name}' {fault}")
    generator = GeneratorConfig(engine=own.engine, vllm=_VLLM | own.vllm)
    context = settings.context_length + 1  # an engine keeps room to sample a token after those that it scores
    changes = {
        "config": config.model_copy(update={"model": model, "generator": generator}),
        "dtype": settings.dtype if own.dtype == "auto" else own.dtype,
        "context_length": min(context, limit or context),
        "adapter_config": b"",
    }
    return EngineStart(settings.model_copy(update=changes), folder, version=0, seed=0, frozen=True)


def _folder(model: ModelConfig) -> Path:
    options = model.hub_options
    inner = Path(options.pop("subfolder", ""))
    if Path(model.name).is_absolute():
        folder = Path(model.name)
    else:
        patterns = [str(inner / pattern) for pattern in _FILES]
        folder = Path(
            snapshot_download(model.name, revision=model.revision, allow_patterns=patterns, **options)
        )
    if not any((folder / inner).glob("model*.safetensors")):
        raise FileNotFoundError(f"{folder / inner} has no weights in the safetensors format")
    return folder / inner
