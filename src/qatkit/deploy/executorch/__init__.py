"""Files for ExecuTorch."""
