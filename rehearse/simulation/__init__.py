"""The simulated ALOHA robot of gym-aloha, and scripted experts for its tasks."""
