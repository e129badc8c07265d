"""Images, from a cell of the data to the model's input. Every role uses the same code, so all see the same.

1. `sources.py` turns a path, a data URL or an object into the bytes of an image file.
2. `pictures.py` decodes those as a viewer does.
3. `processor.py` asks the model's processor for the image's tokens and pixels.
4. `message.py` has what travels: the file's bytes, and which tokens of a sequence stand for them.
5. `vision.py` runs the vision tower, and `inputs.py` puts its features into a forward pass.

Pillow is imported only when an image is met, and torch only by the last two.
"""
