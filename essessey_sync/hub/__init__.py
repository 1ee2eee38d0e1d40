"""A turn's life: start, follow, cancel, lease, shutdown. docs/architecture.md has the map."""
