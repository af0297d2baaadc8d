"""Finding faulty episodes in a dataset."""
