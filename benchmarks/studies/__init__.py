"""Does each update rule learn? One command per study, each through the real roles. See docs/studies.md."""
