"""Makes an encoder smaller and proves what that cost. `workflow.shrink` puts the parts together."""
