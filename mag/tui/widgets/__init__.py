"""Panes that take a frame and draw it."""
