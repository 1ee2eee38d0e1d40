"""Events, and the sinks and sources that need no transport."""
