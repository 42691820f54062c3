"""MindSpore's quantization operators, which ``qatkit.ops.mindspore`` exports."""
