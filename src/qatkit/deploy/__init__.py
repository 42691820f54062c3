"""From a trained model to what runs: its integer weights, its runtime's file, and the proof that the two agree."""
