"""What ExecuTorch and LiteRT share: a ``torch.export`` program in which every integer op stands between DQ and Q."""
