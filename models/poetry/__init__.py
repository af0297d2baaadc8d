"""A character GPT for classical Chinese verse."""
