"""The classification task: classes, or one score, for a text or a pair."""
