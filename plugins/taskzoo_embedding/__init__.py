"""The embedding task: a vector for each text."""
