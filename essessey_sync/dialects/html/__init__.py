"""A turn as HTML fragments, for a page with htmx and no script of its own."""
