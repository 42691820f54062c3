"""What qatkit knows of a model's structure, and what comes with a pretrained one."""
