"""Training on images. See README.md."""
