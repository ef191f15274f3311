class BadInput(Exception):
    """The command line or a file that it names cannot be used. The message says why."""
