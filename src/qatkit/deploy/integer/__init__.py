"""``convert``: a model that computes with integers."""
