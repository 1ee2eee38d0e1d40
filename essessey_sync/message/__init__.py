"""The block protocol: what a turn's events hold, who writes them and who reads them back."""
