"""Scoring a job's file against the float model: its quality, its size and its speed."""
