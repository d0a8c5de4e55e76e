"""What every task's training shares: recipes, the held-out split, the loop, and the record of a run."""
