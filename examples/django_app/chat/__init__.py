"""A Django project that is also its only app."""
