"""``python -m qatkit``, which is also what torchrun starts."""

from qatkit.cli import main

if __name__ == "__main__":
    main()
