"""The store for many hosts. docs/stores.md describes its layout."""
