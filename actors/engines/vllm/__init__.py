"""The vLLM engine. Start reading at `engine.py`.

`worker.py` and `lora_layers.py` run inside vLLM's processes. The other modules import vLLM only when called.
"""
