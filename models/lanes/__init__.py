"""PHNet: lane detection in video."""
