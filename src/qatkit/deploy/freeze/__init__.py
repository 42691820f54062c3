"""From a trained model to a ``FrozenModel``, which holds every number that a file needs."""
