"""Runs a model over a folder of shards, in one process or on Ray, and resumes where it was stopped."""

from taskzoo_serving.bulk.job import Report, run_job

__all__ = ["Report", "run_job"]
