"""The part of a cluster that needs Ray. Importing this package alone does not import it."""
