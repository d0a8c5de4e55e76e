"""The multiple-choice task of taskzoo's tutorial."""
