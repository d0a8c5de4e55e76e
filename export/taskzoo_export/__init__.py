"""Targets: what writes a network as a graph."""
