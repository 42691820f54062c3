"""The bound step: a training forward that works out once what its sites would each work out."""
