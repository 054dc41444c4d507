"""Turns the user's data into the micro-batches that workers train on.

`sources` classifies what the user passed, and `opening` opens it as a `feed.Feed`. The driver asks the feed for
handles to blocks of rows, and each worker's `loader.Loader` fetches those blocks and picks its rows in the
order that `order` defines. `formats` has the file readers, and `formats.registry` says how to add one.
"""
