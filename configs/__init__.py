"""The shipped experiment configs."""
