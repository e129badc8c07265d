"""The command line. Each command imports what it needs, so that help answers at once."""

import contextlib
import io
import os
import re
import signal
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from common.errors import InputError, RunError, Signalled
from common.keys import DEFAULT_REDIS_URL, DEFAULT_RUN
from common.logs import configure_logs, printable
from rollstream.launch.children import print_error

if TYPE_CHECKING:
    from common.config import Config


app = typer.Typer(
    help="Asynchronous reinforcement learning for language models.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

ConfigFile = Annotated[
    Path, typer.Argument(metavar="CONFIG", help="A YAML file of settings.", readable=False)
]
Overrides = Annotated[
    list[str] | None,
    typer.Argument(metavar="KEY=VALUE", help="Settings to change, such as learner.steps=10."),
]
RedisUrl = Annotated[str, typer.Option(envvar="REDIS_URL", help="The Redis that joins the roles.")]
OptionalRedisUrl = Annotated[
    str | None, typer.Option(envvar="REDIS_URL", help="Use this Redis in place of a private one.")
]
RunName = Annotated[str, typer.Option("--run", envvar="ROLLSTREAM_RUN", help="The run's name (run.name).")]
OptionalRunName = Annotated[str | None, typer.Option("--run", envvar="ROLLSTREAM_RUN", help="Sets run.name.")]
RunDir = Annotated[
    Path | None,
    typer.Argument(
        metavar="RUN_DIR",
        help="A run folder, or the config that names one. Default: the live run on the given Redis, or else "
        "the latest under ./runs.",
    ),
]
RedisToAsk = Annotated[str | None, typer.Option(envvar="REDIS_URL", help="The Redis of a live run.")]
RunToFind = Annotated[
    str | None, typer.Option("--run", envvar="ROLLSTREAM_RUN", help="The run's name (run.name).")
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def _config(file: Path, overrides: list[str] | None, name: str | None = None) -> "Config":
    from common.config import load_config

    return load_config(file, [*([f"run.name={name}"] if name else []), *(overrides or [])])


@app.command()
def run(
    config: ConfigFile,
    overrides: Overrides = None,
    redis_url: OptionalRedisUrl = None,
    name: OptionalRunName = None,
) -> None:
    """Train, with all roles on this machine. Resumes if it can."""
    from learner.rewind.settings import with_rewound_settings

    _run(with_rewound_settings(_config(config, overrides, name)), redis_url)


def _run(settings: "Config", redis_url: str | None) -> None:
    from rollstream.dashboard.server import beside_run
    from rollstream.launch.launcher import launch
    from rollstream.results import print_results

    with beside_run(settings):
        launch(settings, redis_url)
    print_results(settings)


@app.command()
def rewind(
    run_dir: Annotated[Path, typer.Argument(metavar="RUN_DIR", help="A run folder, live or stopped.")],
    to: Annotated[int, typer.Option(metavar="STEP", help="The last step to keep. 0 is the start.")],
    overrides: Overrides = None,
    redis_url: OptionalRedisUrl = None,
    no_run: Annotated[bool, typer.Option("--no-run", help="Leave a stopped run stopped.")] = False,
) -> None:
    """Take a run back to an earlier step, and go on from there."""
    from rollstream.rewind import rewind

    if (stopped := rewind(run_dir, to, overrides or [])) and not no_run:
        _run(stopped, redis_url)


@app.command()
def learner(
    config: ConfigFile,
    overrides: Overrides = None,
    redis_url: RedisUrl = DEFAULT_REDIS_URL,
    name: OptionalRunName = None,
) -> None:
    """Run the learner alone."""
    from learner.monitoring.phase import recording_end
    from learner.rewind.settings import with_rewound_settings
    from rollstream.launch.roles import run_learner

    configure_logs("learner")
    rank = int(os.environ.get("RANK", 0))
    settings = with_rewound_settings(_config(config, overrides, name), tell=not rank)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # until the learner can stop between two steps
    with contextlib.nullcontext() if rank else recording_end(settings):
        run_learner(settings, redis_url)


@app.command()
def generator(redis_url: RedisUrl = DEFAULT_REDIS_URL, name: RunName = DEFAULT_RUN) -> None:
    """Run one generator. It reads its settings and the model from Redis."""
    from rollstream.launch.roles import run_worker

    run_worker("generator", redis_url, name)


@app.command()
def reward(redis_url: RedisUrl = DEFAULT_REDIS_URL, name: RunName = DEFAULT_RUN) -> None:
    """Run one reward worker."""
    from rollstream.launch.roles import run_worker

    run_worker("reward", redis_url, name)


@app.command()
def teacher(
    redis_url: RedisUrl = DEFAULT_REDIS_URL,
    name: RunName = DEFAULT_RUN,
    model: Annotated[str, typer.Option(help="Serve only this of the run's teachers. Default: all.")] = "",
) -> None:
    """Run one teacher. It reads its settings from Redis, and its model from the hub or a folder."""
    from rollstream.launch.roles import run_worker

    run_worker(
        "teacher", redis_url, name, str(Path(model).resolve()) if model and Path(model).is_dir() else model
    )


@app.command()
def check(
    config: ConfigFile,
    overrides: Overrides = None,
    as_json: Json = False,
    paid: Annotated[bool, typer.Option("--paid", help="Also try the rewards that cost money.")] = False,
) -> None:
    """Validate settings, data and rewards without training."""
    settings = _config(config, overrides)  # first, so that a typo is refused before torch has loaded
    from rollstream.check.report import check

    check(settings, as_json, paid)


@app.command()
def score(
    config: ConfigFile,
    file: Annotated[Path, typer.Argument(help="JSON Lines with a `completion` and any other columns.")],
    overrides: Overrides = None,
) -> None:
    """Run the rewards on ready completions."""
    from rollstream.score import score

    score(_config(config, overrides), file)


@app.command(name="eval")
def evaluate(
    config: ConfigFile,
    overrides: Overrides = None,
    model: Annotated[str | None, typer.Option(help="A folder or hub id, in place of model.name.")] = None,
    as_json: Json = False,
    pass_rates: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write each prompt's pass rate, as JSON Lines.")
    ] = None,
) -> None:
    """Evaluate a model on the held-out sets."""
    from rollstream.evaluate import evaluate

    other_model = [] if model is None else [f"model.name={model}", "model.revision=null"]
    settings = _config(config, [*(overrides or []), *other_model])
    if model is not None and settings.model.lora and settings.model.lora.adapter:
        # That adapter belongs to model.name. A trained model has it merged in already.
        settings = _config(config, [*(overrides or []), *other_model, "model.lora.adapter=null"])
    evaluate(settings, as_json, pass_rates)


@app.command()
def play(
    config: ConfigFile,
    overrides: Overrides = None,
    model: Annotated[Path | None, typer.Option(help="A saved model. Default: that of run.dir.")] = None,
    search: Annotated[bool, typer.Option(help="Search, or take the model's likeliest action.")] = True,
    episodes: Annotated[int, typer.Option(min=1, help="How many to play.")] = 1,
) -> None:
    """Show a model that was trained with a tree search playing its environment."""
    settings = _config(config, overrides)
    from rollstream.play import play

    play(settings, model, search, episodes)


@app.command()
def export(checkpoint: Path, folder: Annotated[Path, typer.Argument(metavar="DIR")]) -> None:
    """Write a loadable model from a checkpoint."""
    from learner.storage.export import export

    export(checkpoint, folder)
    print(printable(f"The model is in {folder}"))


@app.command()
def init(folder: Annotated[Path, typer.Argument(metavar="DIR")] = Path()) -> None:
    """Write a small project to start from."""
    from rollstream.starter import init

    init(folder)


@app.command()
def submit(
    file: Annotated[Path, typer.Argument(help="Prompts, in any format that data.train takes.")],
    redis_url: RedisUrl = DEFAULT_REDIS_URL,
    name: RunName = DEFAULT_RUN,
    wait: Annotated[
        float, typer.Option(help="Seconds to wait for a learner, or for room in its queue.")
    ] = 30,
) -> None:
    """Add prompts to a live run."""
    from common.submit import submit_rows
    from learner.data.tables import open_table

    print(f"Accepted {submit_rows(open_table(file), redis_url, name, wait)} prompts.")


@app.command()
def status(
    run_dir: RunDir = None,
    overrides: Overrides = None,
    redis_url: RedisToAsk = None,
    name: RunToFind = None,
    as_json: Json = False,
) -> None:
    """Show whether a run is learning, whether it is healthy, and which role to scale."""
    from rollstream.status import print_status

    print_status(run_dir, overrides or [], redis_url, name, as_json)


@app.command()
def dashboard(
    run_dir: RunDir = None,
    overrides: Overrides = None,
    redis_url: RedisToAsk = None,
    name: RunToFind = None,
    host: Annotated[str, typer.Option(help="The address to listen on. There is no login.")] = "127.0.0.1",
    port: Annotated[
        int | None, typer.Option(min=0, max=65_535, help="Default: 8765, or any free one if that is taken.")
    ] = None,
    allow_host: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="A host name by which it may be reached.")
    ] = None,
) -> None:
    """Serve a read-only web page, and Prometheus metrics, for a live or a finished run."""
    from rollstream.dashboard.server import serve
    from rollstream.run_status import find_folder

    configure_logs("dashboard")
    serve(find_folder(run_dir, overrides or [], redis_url, name), host, port, allow_host or [])


def _refuse_settings_as_options(arguments: list[str]) -> None:
    """Other trainers take `--learning_rate=...`. None of our options has a dot or an underscore."""
    for argument in arguments:
        if option := re.match(r"--[\w-]*[._][\w.-]*", argument):
            raise InputError(
                f"{option[0]} is no option. Write a setting as key=value, as in learner.steps=10."
            )


def main() -> None:
    # Libraries' progress bars and advice would break up the log.
    for variable, value in {
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
        "HF_HUB_VERBOSITY": "error",
        "TRANSFORMERS_VERBOSITY": "error",
        "TOKENIZERS_PARALLELISM": "false",
    }.items():
        os.environ.setdefault(variable, value)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # the locale may lack the letters of a row
    configure_logs("command")
    try:
        _refuse_settings_as_options(sys.argv[1:])
        app(prog_name="rollstream")
    except RunError as error:
        print_error(printable(str(error)), "" if isinstance(error, Signalled) else "Error: ")
        sys.exit(error.exit_status)
