"""Which models are served, which of them are loaded, and all that a loaded one owns."""
