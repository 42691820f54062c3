"""Reading a user's data as a stream of samples."""
