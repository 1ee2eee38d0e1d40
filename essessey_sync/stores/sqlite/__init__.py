"""The store for the processes of one host. docs/stores.md describes its layout."""
