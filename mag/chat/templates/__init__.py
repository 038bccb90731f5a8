"""Chat templates: rendering them safely, and fitting any history to one."""
