"""The estimate of the memory that was allocated before the recording."""
