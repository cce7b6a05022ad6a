"""The `span` architecture, which scores every span up to a width, once for each instance that it counts."""
