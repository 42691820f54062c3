"""Reading a ``.tflite`` or a ``.pte`` file, without its runtime. Both become the one graph in ``graph``."""
