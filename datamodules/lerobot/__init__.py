"""Robot recordings in LeRobot's formats, read without changing them."""
