"""The ``Quantizer`` module, the updates of its range, and the searches for ranges and scales."""
