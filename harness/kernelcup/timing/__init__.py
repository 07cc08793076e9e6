"""The fine timer, and the cache flush that precedes it."""
