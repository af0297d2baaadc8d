"""DataModules and their readers."""
