"""Runs a slow `collate` one step ahead, in a forked helper process.

The helper only ever saves time. The worker keeps the rows, and collates them itself whenever it has a doubt.
"""
