"""The qa task: the span of a context that answers a question."""
