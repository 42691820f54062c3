"""The named operators: thin, validated fronts of the kernels."""
