"""What the SQLite and Postgres stores share. docs/store-formats.md describes the tables."""
