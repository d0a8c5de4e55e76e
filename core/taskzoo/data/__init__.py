"""Reads a user's files and Hub data sets as records of the shapes that a task accepts."""

from taskzoo.data.shapes import TEXT, Column, Record, Shape
from taskzoo.data.sources import Data

__all__ = ["TEXT", "Column", "Data", "Record", "Shape"]
