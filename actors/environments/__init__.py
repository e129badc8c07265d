"""Episodes: the model takes turns with an environment or with tools. Start reading at `episodes.py`."""

# Each is loaded in the environment's own process, as a user's class is.
BUILT_IN = {
    "textworld": "actors.environments.textworld_game:TextWorld",
    "openenv": "actors.environments.openenv_client:OpenEnv",
}
