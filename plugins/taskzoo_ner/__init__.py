"""The ner task: entities, or a tag for each word."""
