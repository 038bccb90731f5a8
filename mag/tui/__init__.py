"""The workbench: it draws snapshots and sends commands.

`text`, `wording`, `topology` and `source` serve the command line too, and do not import Textual.
"""
