"""Classical Chinese verse: corpora, scripts and prosody."""
