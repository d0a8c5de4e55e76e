"""Reads a user's files and Hub data sets as records of the shapes that a task accepts."""

from taskzoo.data.files import reading, warn_once
from taskzoo.data.matching import SAMPLE_ROWS
from taskzoo.data.shapes import TEXT, BadRow, Column, Record, Shape
from taskzoo.data.sources import Data
from taskzoo.data.values import label_key, number_in, show, speller, to_label, to_number, whole_number_in

__all__ = [
    "SAMPLE_ROWS",
    "TEXT",
    "BadRow",
    "Column",
    "Data",
    "Record",
    "Shape",
    "label_key",
    "number_in",
    "reading",
    "show",
    "speller",
    "to_label",
    "to_number",
    "warn_once",
    "whole_number_in",
]
