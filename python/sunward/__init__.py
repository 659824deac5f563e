"""Sunward for Python.

`sunward.client` submits and follows jobs. `sunward.checkpoint` saves checkpoints from inside a job.
"""
