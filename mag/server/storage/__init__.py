"""Stored responses, in one SQLite file."""
