"""Other UI protocols, each a pure translation of a turn's events."""
