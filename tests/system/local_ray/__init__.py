"""Tests that share one Ray on this machine, which they find already started, as in a notebook."""
