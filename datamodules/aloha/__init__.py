"""Demonstrations that a scripted expert records in the ALOHA simulator."""
