"""The store for the processes of one host."""
