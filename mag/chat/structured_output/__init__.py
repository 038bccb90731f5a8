"""Holds a reply to its grammar while it is sampled, and checks it once it is whole."""
