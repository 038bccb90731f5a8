"""Picks each op's fastest correct candidate on this machine, within one time budget."""
