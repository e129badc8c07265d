"""The GPU bundle: one folder that checks a machine with no network. See docs/install.md."""
