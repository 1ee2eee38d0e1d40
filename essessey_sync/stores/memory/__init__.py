"""The store for one process."""
