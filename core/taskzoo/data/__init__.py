"""Reads a user's files and Hub data sets as records of the shapes that a task accepts."""

from taskzoo.data.shapes import TEXT, BadRow, Column, Record, Shape
from taskzoo.data.sources import Data

__all__ = ["TEXT", "BadRow", "Column", "Data", "Record", "Shape"]
