"""Many items in one call: sending, merging, buffering and cancelling."""
