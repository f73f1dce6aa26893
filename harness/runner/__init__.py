"""Takes planned runs through the engine until their journals are whole."""
