"""The mlm task: likely tokens for each mask."""
