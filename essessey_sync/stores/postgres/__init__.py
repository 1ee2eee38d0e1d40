"""The store for many hosts, in a database that the site already has."""
