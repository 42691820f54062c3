"""From a trained model to what runs: integer weights, the ONNX file, and the proof that the two agree."""
