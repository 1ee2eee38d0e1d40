"""The store for many hosts. docs/redis.md describes its layout."""
